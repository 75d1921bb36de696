"""Masks from logits that span a letterboxed input, with the two resizes that YOLO's masks take."""

import math
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from objdet.results import rle
from objdet.results.masks import Mask

Floats = NDArray[np.float32]
# From this size on, a pixel's centre surely lies between the centres of four cells.
_SURE_PIXELS_PER_CELL = 2


def letterboxed_mask(
    logits: Floats,
    box: Floats,
    photo: tuple[int, int],
    canvas: tuple[int, int],
    content: tuple[int, int, int, int],
) -> Mask | None:
    """The pixels of `box` whose logit is above 0, or None if there are none.

    `logits` spans the `canvas`, of which `content` (top, left, height, width) shows the `photo`.
    Sizes are height, then width, and `box` is x1, y1, x2, y2 on the photo.
    """
    height, width = photo
    x1, y1, x2, y2 = box.tolist()
    left, right = (min(max(math.ceil(x), 0), width) for x in (x1, x2))
    top, bottom = (min(max(math.ceil(y), 0), height) for y in (y1, y2))
    if left >= right or top >= bottom:
        return None
    # The logits are first enlarged until the padding is a whole number of cells.
    cell = canvas[0] // len(logits)
    zoom = cell // math.gcd(cell, *content)
    down = _Axis(top, bottom, height, content[0], content[2], cell, zoom, logits.shape[0])
    across = _Axis(left, right, width, content[1], content[3], cell, zoom, logits.shape[1])
    window = logits[down.cells, across.cells].astype(np.float32)
    edges = partial(_edges, window, down, across, (left, top, right, bottom), width, height)
    mask = Mask(edges, width, height)
    return mask if _surely_has_pixels(logits, down, across) or mask.area else None


class _Axis:
    """Along one axis, the cells that the photo's pixels from `start` to `stop` depend on."""

    def __init__(
        self,
        start: int,
        stop: int,
        pixels: int,
        margin: int,
        content: int,
        cell: int,
        zoom: int,
        count: int,
    ) -> None:
        # Counted in cells of the enlarged logits.
        self.first_shown, self.shown = margin * zoom // cell, content * zoom // cell
        step = pixels / self.shown
        self.low, self.high = math.floor(start / step) - 1, math.ceil(stop / step) + 1
        self.extent = self.low * step, self.high * step
        first, last = (self.first_shown + index for index in (self.low, self.high))
        self.cells = slice(max(first // zoom - 1, 0), min(last // zoom + 2, count))
        self.inner_cells = slice(math.ceil((first + 2) / zoom), max(last - 2, 0) // zoom)
        self.pixels_per_cell, self.zoom, self.count = step * zoom, zoom, count

    def enlarge(self, window: Floats) -> Floats:
        """From rows at its cells to enlarged ones. Past the photo's border, the last repeats."""
        # Not a matrix product, after which BLAS's threads would spin on the network's cores.
        shown = np.minimum(np.maximum(np.arange(self.low, self.high), 0), self.shown - 1)
        lower, upper, fractions = _enlargement(self.count, self.zoom)
        indices = self.first_shown + shown
        rows: Floats = window.take(lower[indices] - self.cells.start, axis=0)
        if self.zoom > 1:
            steps = window.take(upper[indices] - self.cells.start, axis=0) - rows
            rows += steps * fractions[indices, None]
        return rows


@lru_cache(maxsize=32)
def _enlargement(count: int, zoom: int) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
    """For each enlarged cell, the two that it lies between, and how far along."""
    positions = ((np.arange(count * zoom) + 0.5) / zoom - 0.5).clip(0, count - 1)
    lower = positions.astype(np.intp)
    return lower, np.minimum(lower + 1, count - 1), (positions - lower).astype(np.float32)


def _edges(
    window: Floats, down: _Axis, across: _Axis, box: rle.Window, width: int, height: int
) -> rle.Edges:
    grid = across.enlarge(down.enlarge(window).T).T
    (top, bottom), (left, right) = down.extent, across.extent
    return rle.from_grid(grid, (left, top, right, bottom), rle.JUST_ABOVE_ZERO, width, height, box)


def _surely_has_pixels(logits: Floats, down: _Axis, across: _Axis) -> bool:
    """A quick look for a square of positive cells in the box, so that most masks stay lazy."""
    if min(down.pixels_per_cell, across.pixels_per_cell) < _SURE_PIXELS_PER_CELL:
        return False
    positive = logits[down.inner_cells, across.inner_cells] > 0
    pairs = positive[1:] & positive[:-1]
    return bool((pairs[:, 1:] & pairs[:, :-1]).any())
