"""Run-length arithmetic on masks, and COCO's text form of it.

A mask is held as its *edges*: the rising positions, counted down each column of the image in
turn, at which it switches on and off. Nothing here costs more than the outline is long.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Edges: TypeAlias = NDArray[np.int64]
Extent: TypeAlias = tuple[float, float, float, float]
Window: TypeAlias = tuple[int, int, int, int]  # Left, top, right and bottom, in whole pixels.

# The threshold for logits: one of 0 would take in the zeros beyond a grid.
JUST_ABOVE_ZERO = 1e-30
NO_EDGES: Edges = np.zeros(0, np.int64)
_MAX_DIGITS = 12  # Of five bits each, in an int64.


def from_grid(
    grid: NDArray[np.float32],
    extent: Extent,
    threshold: float,
    width: int,
    height: int,
    window: Window | None = None,
) -> Edges:
    """Where `grid`, stretched bilinearly over `extent`, reaches `threshold` at pixel centres.

    Down one column of pixels the value is linear between the grid's rows, so the crossings are
    solved for, and the pixels between them are never computed. Only those in `window` count.
    """
    left, top, right, bottom = window or (0, 0, width, height)
    x1, y1, x2, y2 = extent
    if not (grid.size and 0 < x2 - x1 < math.inf and 0 < y2 - y1 < math.inf):
        return NO_EDGES
    rows, columns = grid.shape
    step_x, step_y = (x2 - x1) / columns, (y2 - y1) / rows
    # Cell (0, 0) of the zero-padded grid lies on this pixel's centre.
    origin_x, origin_y = x1 - step_x / 2 - 0.5, y1 - step_y / 2 - 0.5
    left = max(math.ceil(origin_x), left)
    right = min(math.ceil(origin_x + (columns + 1) * step_x), right)
    if left >= right:
        return NO_EDGES

    padded = np.zeros((columns + 3, rows + 2), np.float32)
    padded[1:-2, 1:-1] = grid.T
    position = (np.arange(left, right) - origin_x) / step_x
    cell = position.astype(np.intp)
    values = (padded[1:] - padded[:-1]).take(cell, axis=0)
    values *= (position - cell).astype(np.float32)[:, None]
    values += padded.take(cell, axis=0)

    column, row = find_crossings(values, threshold)
    return from_crossings(column + left, row * step_y + origin_y, top, bottom, height)


def find_crossings(
    values: NDArray[np.float32], threshold: float
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The columns and fractional rows at which [columns, rows] values pass `threshold`.

    Each column must start and end below it.
    """
    rows, values = values.shape[1], values.ravel()
    inside = values >= threshold
    (crossings,) = (inside[1:] != inside[:-1]).nonzero()
    before, after = values[crossings], values[1:][crossings]
    column, row = np.divmod(crossings, rows)
    return column, row + np.fmax((threshold - before) / (after - before), 0)  # fmax drops a NaN.


def from_crossings(
    column: NDArray[np.int64], y: NDArray[np.float64], top: int, bottom: int, height: int
) -> Edges:
    """From where runs start and stop, in turn, with pixels' centres at whole `y`."""
    # A pixel exactly on a crossing is inside, whether the run starts or stops there.
    y[1::2] = np.nextafter(y[1::2], math.inf)
    y = np.minimum(np.maximum(np.ceil(y), top), bottom)
    return _tidy(column * height + y.astype(np.int64))


def from_array(pixels: NDArray[np.bool_]) -> Edges:
    """The edges of a boolean array at the image's size."""
    return np.flatnonzero(np.diff(pixels.ravel(order="F"), prepend=False, append=False))


def to_window(edges: Edges, height: int) -> tuple[NDArray[np.bool_], int, int]:
    """The smallest boolean window that holds the mask, and its left and top."""
    if not edges.size:
        return np.zeros((0, 0), bool), 0, 0
    column, rows = _spans(edges, height)
    left, top = int(column[0]), int(rows.min())
    columns, tall = int(column[-1]) + 1 - left, int(rows.max()) - top
    counts = _counts(((column - left) * tall - top + rows).T.ravel(), columns * tall)
    flat = np.repeat(np.arange(len(counts)) % 2 == 1, counts)
    return flat.reshape(columns, tall).T, left, top


def move(edges: Edges, height: int, left: int, top: int, new_height: int) -> Edges:
    """The same mask, with its image placed at (`left`, `top`) in a larger one."""
    column, rows = _spans(edges, height)
    return _tidy(((column + left) * new_height + top + rows).T.ravel())


def union(masks: Sequence[Edges]) -> Edges:
    """The pixels that any of `masks` holds."""
    edges = np.concatenate(masks)
    starts, stops = np.sort(edges[::2]), np.sort(edges[1::2])
    (gaps,) = (starts[1:] > stops[:-1]).nonzero()
    return np.sort(np.concatenate([starts[:1], starts[gaps + 1], stops[gaps], stops[-1:]]))


def encode(edges: Edges, pixel_count: int) -> str:
    """COCO's compressed counts: signed base-32 numbers, each less the one two before it."""
    counts = _counts(edges, pixel_count)
    if counts[-1] == 0:
        counts = counts[:-1]
    counts[3:] -= counts[1:-2].copy()
    digit_count = (pixel_count.bit_length() + 5) // 5
    rest = counts >> np.arange(0, 5 * digit_count, 5)[:, None]
    more = (rest + 16).view(np.uint64) > 31
    characters = (rest.astype(np.uint8) & 31) + (more.view(np.uint8) * np.uint8(32) + np.uint8(48))
    used = np.ones_like(more)
    used[1:] = more[:-1]
    return str(characters.T[used.T], "ascii")


def decode(counts: Any, pixel_count: int) -> Edges:
    """The edges of compressed or plain COCO counts; ValueError if they do not fit the image."""
    lengths = _parse(counts) if isinstance(counts, str | bytes) else np.asarray(counts, np.int64)
    if lengths.ndim != 1 or (lengths < 0).any() or sum(lengths.tolist()) != pixel_count:
        raise ValueError("its runs do not add up to its size")
    return _tidy(np.cumsum(lengths)[: len(lengths) // 2 * 2])


def _parse(text: str | bytes) -> NDArray[np.int64]:
    raw = text.encode("ascii") if isinstance(text, str) else text
    codes = np.frombuffer(raw, np.uint8).astype(np.int64) - 48
    (last,) = (codes < 32).nonzero()
    sizes = np.diff(last, prepend=-1)
    if not last.size or codes[-1] >= 32 or (codes >> 6).any() or sizes.max() > _MAX_DIGITS:
        raise ValueError("its counts are not COCO's compressed text")
    first = last + 1 - sizes
    digits = codes & 31
    digits[last] -= (digits[last] & 16) * 2
    counts: NDArray[np.int64] = np.add.reduceat(
        digits << 5 * (np.arange(len(codes)) - np.repeat(first, sizes)), first
    )
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


def _counts(edges: Edges, pixel_count: int) -> NDArray[np.int64]:
    counts = np.empty(len(edges) + 1, np.int64)
    counts[:-1], counts[-1] = edges, pixel_count
    counts[1:] -= edges
    return counts


def _spans(edges: Edges, height: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The runs, cut at the ends of columns: their columns [n], and start and stop rows [2, n]."""
    starts, stops = edges[::2], edges[1::2]
    first = starts // height
    pieces = (stops - 1) // height - first + 1
    run = np.repeat(np.arange(len(starts)), pieces)
    column = (first + pieces - pieces.cumsum())[run] + np.arange(len(run))
    return column, (np.stack([starts[run], stops[run]]) - column * height).clip(0, height)


def _tidy(edges: Edges) -> Edges:
    """Drop empty runs and join touching ones, so that equal masks have equal edges."""
    if (edges[1:] > edges[:-1]).all():
        return edges
    edges = np.maximum.accumulate(edges)
    (last,) = np.append(edges[1:] != edges[:-1], True).nonzero()
    repeats = last + 1
    repeats[1:] -= last[:-1] + 1
    return np.asarray(edges[last[repeats & 1 == 1]], np.int64)
