"""Which boxes overlap, among many thousands, without comparing all against all."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.int64]

_DENSE_COUNT = 128  # So few boxes are quickest compared directly.
# A cut that leaves more than this share on one side gains little, and might recur without end.
_LARGEST_HALF = 0.8


def overlapping_pairs(boxes: Floats, class_ids: Indices) -> Indices:
    """[2, n] indices of the boxes that overlap and share a class, each pair once, rising."""
    codes = [np.zeros(0, np.int64)]
    for class_id in np.unique(class_ids):
        for members in _neighbourhoods(boxes, np.flatnonzero(class_ids == class_id)):
            x1, y1, x2, y2 = boxes[members].T
            starts_before_end = (x1[:, None] < x2) & (y1[:, None] < y2)
            first, second = np.triu(starts_before_end & starts_before_end.T, 1).nonzero()
            codes.append(members[first] * len(boxes) + members[second])
    return np.stack(np.divmod(np.unique(np.concatenate(codes)), len(boxes)))


def _neighbourhoods(boxes: Floats, members: Indices) -> Iterator[Indices]:
    """Halve the plane until few boxes share a part; a box on the line goes to both halves."""
    if len(members) > _DENSE_COUNT:
        splits = []
        for axis in (0, 1):
            low, high = boxes[members, axis], boxes[members, axis + 2]
            line = np.median(low + high) / 2
            splits.append((members[low < line], members[high > line]))
        halves = min(splits, key=lambda split: max(map(len, split)))
        if max(map(len, halves)) < _LARGEST_HALF * len(members):
            for half in halves:
                yield from _neighbourhoods(boxes, half)
            return
    yield members


def intersect(a: Floats, b: Floats) -> Floats:
    """Row by row, the box that both cover; it is inside out where they do not meet."""
    return np.hstack([np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:])])


def area(boxes: Floats) -> Floats:
    """Each box's area, or 0 if it is inside out."""
    areas: Floats = (boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(axis=1)
    return areas
