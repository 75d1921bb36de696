"""COCO's average precision, from matched detections."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from objdet.evaluation.matching import IOU_THRESHOLDS, SIZE_RANGES, Cases, in_case

RECALLS = np.linspace(0, 1, 101)

# Precision, as sizes x IoU thresholds x recalls; NaN for a size with nothing to find.
Curves: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True)
class AveragePrecision:
    """On the scale of 0 to 100. A size is None where no annotated object has it."""

    ap: float
    ap50: float
    ap75: float
    small: float | None
    medium: float | None
    large: float | None
    per_class: Mapping[str, float]


def precision_curves(hits: Cases, counted: Cases, wanted: Cases) -> Curves:
    """One class's curves, from its detections by falling score, and its objects."""
    curves = np.full((len(SIZE_RANGES), len(IOU_THRESHOLDS), len(RECALLS)), np.nan)
    for size in range(len(SIZE_RANGES)):
        if not (objects := np.count_nonzero(in_case(wanted, size))):
            continue
        for threshold in range(len(IOU_THRESHOLDS)):
            is_hit = in_case(hits, size, threshold)[in_case(counted, size, threshold)]
            ranks = np.flatnonzero(is_hit) + 1
            found = np.arange(1, len(ranks) + 1)
            # The best precision at this recall or a higher one, and 0 beyond the last hit.
            best = np.append(np.maximum.accumulate((found / ranks)[::-1])[::-1], 0)
            curves[size, threshold] = best[np.searchsorted(found / objects, RECALLS)]
    return curves


def average(curves: Mapping[str, Curves]) -> AveragePrecision:
    overall, *by_size = 100 * np.stack(list(curves.values()), axis=1)
    small, medium, large = (
        None if np.isnan(of_size).all() else float(np.nanmean(of_size)) for of_size in by_size
    )
    return AveragePrecision(
        ap=float(overall.mean()),
        ap50=float(overall[:, 0].mean()),
        ap75=float(overall[:, 5].mean()),
        small=small,
        medium=medium,
        large=large,
        per_class=dict(zip(curves, overall.mean(axis=(1, 2)).tolist(), strict=True)),
    )
