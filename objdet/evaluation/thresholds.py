"""Precision, recall, F1 and the confusion matrix at a threshold, for boxes at IoU 0.5."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from objdet.evaluation.matching import in_case
from objdet.evaluation.outcomes import Outcomes, Ranking


@dataclass(frozen=True)
class Counts:
    """The ratios run from 0 to 1, and are 0 where there is nothing to divide by."""

    precision: float
    recall: float
    f1: float
    true_positives: int
    false_positives: int
    false_negatives: int


@dataclass(frozen=True)
class OperatingPoint(Counts):
    """The counts of all classes together, and of each, among detections above `min_score`.

    `confusion_matrix[i, j]` counts objects of `labels[i]` that were found as `labels[j]`. Its last
    column has the objects that were missed, and its last row the detections of nothing.
    """

    min_score: float | Mapping[str, float]
    per_class: Mapping[str, Counts] = field(repr=False)
    labels: tuple[str, ...] = field(repr=False)
    confusion_matrix: NDArray[np.int64] = field(repr=False, compare=False)


class Mistakes(NamedTuple):
    """Rows of the outcomes' tables. A detection in `mislabelled` lies on that in `mistaken`."""

    false: NDArray[np.intp]
    missed: NDArray[np.intp]
    mislabelled: NDArray[np.intp]
    mistaken: NDArray[np.intp]


def ratios(right: ArrayLike, detections: ArrayLike, objects: int) -> NDArray[np.float64]:
    """Precision, recall and F1, along the first axis."""
    right, detections = np.asarray(right), np.asarray(detections)
    f1 = 2 * right / np.maximum(detections + objects, 1)
    return np.array([right / np.maximum(detections, 1), right / max(objects, 1), f1])


def sweep(ranking: Ranking, objects: int, min_scores: NDArray[np.float32]) -> NDArray[np.float64]:
    """The `ratios` at each of `min_scores`."""

    def above(chosen: NDArray[np.bool_]) -> NDArray[np.intp]:
        scores = np.sort(ranking.scores[chosen])
        return len(scores) - np.searchsorted(scores, min_scores, "right")

    return ratios(above(in_case(ranking.hits)), above(in_case(ranking.counted)), objects)


def best_min_score(ranking: Ranking, objects: int) -> float | None:
    """The threshold of best F1, in few digits; None if no detection is right."""
    # F1 rises only at a right detection, so the best threshold lies just below one of those.
    right = np.unique(ranking.scores[in_case(ranking.hits) & (ranking.scores > 0)])[::-1]
    if not right.size:
        return None
    just_below = np.nextafter(right, np.float32(0))
    best = np.argmax(sweep(ranking, objects, just_below)[2])
    lowest_kept = right[best]
    dropped = ranking.scores[in_case(ranking.counted) & (ranking.scores < lowest_kept)]
    # Nothing is known of scores below all that were given, so the threshold stays close.
    highest_dropped = dropped.max() if dropped.size else max(lowest_kept - 0.02, 0.0)
    middle = (float(lowest_kept) + float(highest_dropped)) / 2
    rounded = (round(middle, digits) for digits in range(2, 9))
    fitting = (score for score in rounded if highest_dropped <= np.float32(score) < lowest_kept)
    return next(fitting, float(just_below[best]))


def find_mistakes(outcomes: Outcomes, min_scores: NDArray[np.float32]) -> Mistakes:
    """With a threshold for each class. By falling score, a wrong detection takes the missed
    object of another class that it overlaps most, if there is one."""
    ranking, objects, mix_ups = outcomes.by_box, outcomes.objects, outcomes.mix_ups
    is_kept = ranking.scores > min_scores[outcomes.detections.class_ids]
    is_false = is_kept & in_case(ranking.counted & ~ranking.hits)
    is_missed = in_case(objects.wanted) & (objects.found_at <= min_scores[objects.class_ids])

    order = np.lexsort((-mix_ups.ious, -ranking.scores[mix_ups.detections]))
    order = order[(is_false[mix_ups.detections] & is_missed[mix_ups.objects])[order]]
    taken = []
    for pair in order.tolist():
        detection, truth = mix_ups.detections[pair], mix_ups.objects[pair]
        if is_false[detection] and is_missed[truth]:
            is_false[detection] = is_missed[truth] = False
            taken.append(pair)
    false, missed = np.flatnonzero(is_false), np.flatnonzero(is_missed)
    return Mistakes(false, missed, mix_ups.detections[taken], mix_ups.objects[taken])


def operating_point(
    outcomes: Outcomes, min_scores: NDArray[np.float32], given: float | Mapping[str, float]
) -> OperatingPoint:
    names, objects, found = outcomes.classes.names, outcomes.objects, outcomes.detections.class_ids
    mistakes = find_mistakes(outcomes, min_scores)
    right = objects.class_ids[objects.found_at > min_scores[objects.class_ids]]
    matrix = np.zeros((len(names) + 1, len(names) + 1), np.int64)
    np.add.at(matrix, (right, right), 1)
    np.add.at(matrix, (objects.class_ids[mistakes.mistaken], found[mistakes.mislabelled]), 1)
    np.add.at(matrix[:, -1], objects.class_ids[mistakes.missed], 1)
    np.add.at(matrix[-1], found[mistakes.false], 1)

    # For each class: its right detections, all of its detections, and its objects.
    tallies = np.stack([matrix.diagonal(), matrix.sum(axis=0), matrix.sum(axis=1)], axis=1)[:-1]
    return OperatingPoint(
        **asdict(_counts(*tallies.sum(axis=0).tolist())),
        min_score=given,
        per_class={name: _counts(*row) for name, row in zip(names, tallies.tolist(), strict=True)},
        labels=names,
        confusion_matrix=matrix,
    )


def _counts(right: int, detections: int, objects: int) -> Counts:
    precision, recall, f1 = ratios(right, detections, objects).tolist()
    return Counts(precision, recall, f1, right, detections - right, objects - right)
