"""Matching one image's detections with its annotated objects, by COCO's rules.

COCO matches 40 times: at 10 IoU thresholds, for each of 4 ranges of size. Here those 40 *cases*
are the bits of an integer, bit `10 * size + threshold`, so one pass decides them all.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Cases: TypeAlias = NDArray[np.int64]

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# In square pixels: all, small, medium and large.
SIZE_RANGES = np.array([(0, np.inf), (0, 32**2), (32**2, 96**2), (96**2, np.inf)])

_FIRST_CASES = 1 << len(IOU_THRESHOLDS) * np.arange(len(SIZE_RANGES), dtype=np.int64)
_CASES_OF_SIZE = _FIRST_CASES * ((1 << len(IOU_THRESHOLDS)) - 1)
# By the number of thresholds that an overlap reaches.
_CASES_REACHED = (
    (1 << np.arange(len(IOU_THRESHOLDS) + 1, dtype=np.int64)) - 1
) * _FIRST_CASES.sum()
_ALL_CASES = int(_CASES_OF_SIZE.sum())


class Matches(NamedTuple):
    """For each detection, the cases in which it is right, and those in which it counts at all.

    `finders` has the detection that found each object, at IoU 0.5 and any size; -1 if none did.
    """

    hits: Cases
    counted: Cases
    finders: NDArray[np.int64]


def in_case(cases: Cases, size: int = 0, threshold: int = 0) -> NDArray[np.bool_]:
    """Which of `cases` hold one case: by default any size, at IoU 0.5."""
    bit = 1 << (size * len(IOU_THRESHOLDS) + threshold)
    return np.asarray(cases & bit != 0)


def cases_by_area(areas: NDArray[Any]) -> Cases:
    is_within = (areas[:, None] >= SIZE_RANGES[:, 0]) & (areas[:, None] <= SIZE_RANGES[:, 1])
    return np.asarray(is_within @ _CASES_OF_SIZE)


def match(
    ious: NDArray[np.float64], scores: NDArray[np.float32], areas: NDArray[Any], wanted: Cases
) -> Matches:
    """`ious` is detections x objects, and 0 across classes. `wanted` says when an object counts.

    By falling score, each detection takes the free object that it overlaps most. Failing that it
    may take one that does not count, and then counts for nothing itself. An object that never
    counts, such as a crowd, can be taken again. A miss counts only in the ranges of its own size.
    """
    rows, columns = np.nonzero(ious >= IOU_THRESHOLDS[0])
    overlaps = ious[rows, columns]
    reached = _CASES_REACHED[np.searchsorted(IOU_THRESHOLDS, overlaps, "right")]
    # Of objects that overlap a detection equally, COCO takes the last.
    order = np.lexsort((-columns, -overlaps, rows, -scores[rows]))
    choices: dict[int, list[tuple[int, int]]] = {}
    for row, column, cases in np.stack([rows, columns, reached], axis=1)[order].tolist():
        choices.setdefault(row, []).append((column, cases))

    hits, counted = np.zeros(len(scores), np.int64), cases_by_area(areas)
    finders = np.full(len(wanted), -1)
    counts_in: list[int] = wanted.tolist()
    free = [_ALL_CASES] * len(wanted)
    for row, objects in choices.items():
        hit = excused = 0
        for column, cases in objects:
            taken = cases & free[column] & counts_in[column] & ~hit
            hit |= taken
            free[column] &= ~taken
            if taken & 1:
                finders[column] = row
        for column, cases in objects:
            taken = cases & free[column] & ~counts_in[column] & ~hit & ~excused
            excused |= taken
            if counts_in[column]:
                free[column] &= ~taken
        hits[row] = hit
        counted[row] = (int(counted[row]) | hit) & ~excused
    return Matches(hits, counted, finders)
