"""`Evaluation`: the figures of one model on one dataset."""

import os
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from objdet.datasets import Dataset
from objdet.errors import unknown_name
from objdet.evaluation import thresholds
from objdet.evaluation.average_precision import AveragePrecision, average
from objdet.evaluation.outcomes import Outcomes
from objdet.evaluation.thresholds import OperatingPoint
from objdet.files.paths import expand_home
from objdet.options import fraction

_WHEN_NOTHING_IS_RIGHT = 0.5


@dataclass(frozen=True)
class Evaluation:
    """AP is the mean over the categories that match a class of the model and have annotations.

    `mask` is None unless the model has masks and so has every one of those annotations.
    `best_min_score` is the threshold of best F1, and `best_min_scores` each class's own, under the
    model's names; `predict` takes either. `lowest_score` is that of the weakest detection.
    `unmatched_categories` are annotated but unknown to the model; `unmatched_labels` the reverse.
    `boxes_without_masks` counts the annotations that kept a model with masks from a mask AP.
    The other counts are those of the `Dataset`.
    """

    images: int
    split: str | None
    box: AveragePrecision
    mask: AveragePrecision | None
    best_min_score: float
    best_min_scores: Mapping[str, float] = field(repr=False)
    lowest_score: float | None
    unmatched_categories: tuple[str, ...]
    unmatched_labels: tuple[str, ...]
    boxes_without_masks: int
    empty_boxes: int
    unlabelled_images: int
    unused_label_files: int
    # Not a field, so that `dataclasses.asdict` gives plain figures.
    outcomes: InitVar[Outcomes]

    def __post_init__(self, outcomes: Outcomes) -> None:
        self._outcomes: Outcomes
        object.__setattr__(self, "_outcomes", outcomes)

    def at(self, min_score: float | Mapping[str, float]) -> OperatingPoint:
        """Precision, recall, F1 and the confusion matrix of the boxes above a score, at IoU 0.5.

        A mapping gives some classes their own thresholds, and the rest `best_min_score`.
        """
        return thresholds.operating_point(self._outcomes, self._by_class(min_score), min_score)

    def save_plots(
        self, folder: str | os.PathLike[str], min_score: float | Mapping[str, float] | None = None
    ) -> list[Path]:
        """Draw the curves, the confusion matrix and the worst mistakes, and return their paths.

        The last two are at `min_score`, by default the best one.
        """
        from objdet.evaluation.plots import save_plots

        chosen = self.best_min_score if min_score is None else min_score
        return save_plots(
            self._outcomes, self.at(chosen), self._by_class(chosen), expand_home(folder)
        )

    def _by_class(self, min_score: float | Mapping[str, float]) -> NDArray[np.float32]:
        names, labels = self._outcomes.classes.names, self._outcomes.classes.labels
        if not isinstance(min_score, Mapping):
            return np.full(len(names), fraction("min_score", min_score), np.float32)
        places = {name: place for side in (names, labels) for place, name in enumerate(side)}
        min_scores = np.full(len(names), self.best_min_score, np.float32)
        for name, score in min_score.items():
            if name in places:
                min_scores[places[name]] = fraction(f"min_score of {name!r}", score)
            elif name not in self.unmatched_labels:
                raise unknown_name("class", str(name), names)
        return min_scores


def summarise(outcomes: Outcomes, dataset: Dataset, boxes_without_masks: int) -> Evaluation:
    classes, by_box = outcomes.classes, outcomes.by_box
    best = thresholds.best_min_score(by_box, int(np.count_nonzero(outcomes.objects.wanted)))
    if best is None:
        best = _WHEN_NOTHING_IS_RIGHT
    own = {
        classes.labels[class_id]: thresholds.best_min_score(ranked, int(np.count_nonzero(wanted)))
        for class_id, ranked, wanted in outcomes.ranked(by_box)
    }
    return Evaluation(
        images=len(dataset.samples),
        split=dataset.split,
        box=average(outcomes.curves(by_box)),
        mask=average(outcomes.curves(outcomes.by_mask)) if outcomes.by_mask else None,
        best_min_score=best,
        best_min_scores={label: best if score is None else score for label, score in own.items()},
        lowest_score=float(by_box.scores.min()) if by_box.scores.size else None,
        unmatched_categories=classes.unmatched_categories,
        unmatched_labels=classes.unmatched_labels,
        boxes_without_masks=boxes_without_masks,
        empty_boxes=dataset.empty_boxes,
        unlabelled_images=dataset.unlabelled_images,
        unused_label_files=dataset.unused_label_files,
        outcomes=outcomes,
    )
