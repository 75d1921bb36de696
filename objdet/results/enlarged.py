"""Masks from logits that are enlarged a whole number of times and then resized, as RTMDet's are.

Both steps are bilinear. Along an axis, the result is then straight but for two bends at each cell:
the enlarged pixels on either side of its centre. So the enlarged logits are never made.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from objdet.results import rle
from objdet.results.masks import Mask

Floats = NDArray[np.float32]
Places = NDArray[np.float64]


def enlarged_mask(
    logits: Floats, zoom: int, resized: tuple[int, int], width: int, height: int
) -> Mask:
    """Where `logits` exceed 0, once enlarged `zoom` times and `resized` to some rows and columns.

    The image is the top left of that, and has no mask beyond it.
    """
    edges = partial(_edges, logits.astype(np.float32), zoom, resized, width, height)
    return Mask(edges, width, height)


class _Axis:
    """The bends around the cells that are `used`, as places among all `count` and in the image."""

    def __init__(
        self, used: NDArray[np.intp], count: int, zoom: int, resized: int, side: int
    ) -> None:
        first, last = max(used[0] - 1, 0), min(used[-1] + 1, count - 1)
        # Half a pixel from a centre if `zoom` is even, and on it if not.
        aside = 0.5 / zoom * (1 - zoom % 2)
        cells = (np.arange(first, last + 1)[:, None] + [-aside, aside]).ravel()
        self.pixels: Places = (cells + 0.5) * (resized / count) - 0.5
        self.cells: Places = cells.clip(0, count - 1)
        # Beyond the outermost cells, their values go on.
        self.start = 0 if first == 0 else int(self.pixels[0])
        self.stop = min(resized if last == count - 1 else int(self.pixels[-1]) + 1, resized, side)


def _rows_at(values: Floats, places: Places) -> Floats:
    """Not a matrix product, after which BLAS's threads would spin on the network's cores."""
    lower = places.astype(np.intp)
    rows: Floats = np.diff(values, axis=0, append=values[-1:]).take(lower, axis=0)
    rows *= (places - lower).astype(np.float32)[:, None]
    rows += values.take(lower, axis=0)
    return rows


def _edges(
    logits: Floats, zoom: int, resized: tuple[int, int], width: int, height: int
) -> rle.Edges:
    # Cells further beyond the image than these do not reach into it.
    shown = zip(logits.shape, (height, width), resized, strict=True)
    near = logits[tuple(slice(count * side // whole + 2) for count, side, whole in shown)]
    rows, columns = (np.flatnonzero(near.max(axis) > 0) for axis in (1, 0))
    if not rows.size:
        return rle.NO_EDGES
    down = _Axis(rows, logits.shape[0], zoom, resized[0], height)
    across = _Axis(columns, logits.shape[1], zoom, resized[1], width)
    if across.start >= across.stop or down.start >= down.stop:
        return rle.NO_EDGES

    bends = _rows_at(_rows_at(logits, down.cells).T, across.cells)
    # A zero before and after each column closes its runs, beyond the rows that count.
    bends = np.pad(bends, ((0, 0), (1, 1)))
    ys = np.concatenate([[-1], down.pixels, [resized[0]]])
    xs = np.arange(across.start, across.stop)
    values = _rows_at(bends, np.interp(xs, across.pixels, np.arange(len(bends))))
    column, place = rle.find_crossings(values, rle.JUST_ABOVE_ZERO)
    y = np.interp(place, np.arange(len(ys)), ys)
    return rle.from_crossings(column + across.start, y, down.start, down.stop, height)
