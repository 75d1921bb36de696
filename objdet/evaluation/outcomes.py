"""What became of every detection and every object, as one table for each.

Each image is matched as its result arrives, and leaves only a few arrays. So time and memory grow
in step with the dataset, and every later figure is a pass over these tables.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask  # type: ignore[import-untyped]

from objdet.datasets import Sample
from objdet.datasets.checks import check_size
from objdet.datasets.records import to_rle
from objdet.evaluation.average_precision import Curves, precision_curves
from objdet.evaluation.classes import SharedClasses
from objdet.evaluation.matching import IOU_THRESHOLDS, Cases, cases_by_area, in_case, match
from objdet.results import Result


class Ranking(NamedTuple):
    """How the detections fared, by their boxes or by their masks; see `matching.Matches`."""

    scores: NDArray[np.float32]
    hits: Cases
    counted: Cases


class Detections(NamedTuple):
    images: NDArray[np.int32]
    class_ids: NDArray[np.int32]
    boxes: NDArray[np.float32]


class Objects(NamedTuple):
    """`found_at` is the score of the detection that found each, at IoU 0.5; -inf if none did."""

    images: NDArray[np.int32]
    class_ids: NDArray[np.int32]
    boxes: NDArray[np.float64]
    wanted: Cases
    found_at: NDArray[np.float32]


class MixUps(NamedTuple):
    """Wrong detections that lie on an object of another class, as rows of the two tables."""

    detections: NDArray[np.int64]
    objects: NDArray[np.int64]
    ious: NDArray[np.float64]


_Table = TypeVar("_Table", Ranking, Detections, Objects, MixUps)


@dataclass(frozen=True)
class Outcomes:
    """Class ids index `classes.names`, and image numbers `samples`."""

    classes: SharedClasses
    samples: Sequence[Sample]
    detections: Detections
    objects: Objects
    mix_ups: MixUps
    by_box: Ranking
    by_mask: Ranking | None

    def ranked(self, ranking: Ranking) -> Iterator[tuple[int, Ranking, Cases]]:
        """Each class, with its detections by falling score, and when each of its objects counts."""
        count = len(self.classes.names)
        detections = _rows_by_class(self.detections.class_ids, count)
        for class_id, objects in enumerate(_rows_by_class(self.objects.class_ids, count)):
            rows = detections[class_id]
            rows = rows[np.argsort(-ranking.scores[rows], kind="stable")]
            ranked = Ranking(ranking.scores[rows], ranking.hits[rows], ranking.counted[rows])
            yield class_id, ranked, self.objects.wanted[objects]

    def curves(self, ranking: Ranking) -> dict[str, Curves]:
        """Of the classes that have something to find."""
        return {
            self.classes.names[class_id]: precision_curves(ranked.hits, ranked.counted, wanted)
            for class_id, ranked, wanted in self.ranked(ranking)
            if wanted.any()
        }


def collect(
    samples: Sequence[Sample],
    results: Iterable[Result],
    classes: SharedClasses,
    *,
    with_masks: bool,
) -> Outcomes:
    """Match each sample with its result."""
    detections, objects, mix_ups, by_box, by_mask = [], [], [], [], []
    detection_count = object_count = 0
    for image, (sample, result) in enumerate(zip(samples, results, strict=True)):
        check_size(sample.path, (result.width, result.height), (sample.width, sample.height))
        (rows,) = np.nonzero(classes.of_label[result.class_ids] >= 0)
        (columns,) = np.nonzero(classes.of_category[sample.class_ids] >= 0)
        found_classes = classes.of_label[result.class_ids[rows]].astype(np.int32)
        true_classes = classes.of_category[sample.class_ids[columns]].astype(np.int32)
        is_same_class = found_classes[:, None] == true_classes
        wanted = cases_by_area(sample.areas[columns]) * ~sample.is_optional[columns]

        scores, boxes, true_boxes = result.scores[rows], result.boxes[rows], sample.boxes[columns]
        sized = _with_sizes(boxes)
        ious = _ious(sized, _with_sizes(true_boxes), sample.is_crowd[columns])
        hits, counted, finders = match(
            ious * is_same_class, scores, sized[:, 2] * sized[:, 3], wanted
        )
        found_at = np.append(scores, np.float32(-np.inf))[finders]
        is_wrong = in_case(counted & ~hits)[:, None]
        pairs = np.nonzero((ious >= IOU_THRESHOLDS[0]) & ~is_same_class & is_wrong & (wanted != 0))

        by_box.append(Ranking(scores, hits, counted))
        detections.append(Detections(np.full(len(rows), image, np.int32), found_classes, boxes))
        images = np.full(len(columns), image, np.int32)
        objects.append(Objects(images, true_classes, true_boxes, wanted, found_at))
        mix_ups.append(MixUps(pairs[0] + detection_count, pairs[1] + object_count, ious[pairs]))
        detection_count += len(rows)
        object_count += len(columns)
        if with_masks:
            by_mask.append(_match_masks(sample, result, rows, columns, is_same_class, wanted))
    return Outcomes(
        classes,
        samples,
        _joined(detections),
        _joined(objects),
        _joined(mix_ups),
        _joined(by_box),
        _joined(by_mask) if with_masks else None,
    )


def _match_masks(
    sample: Sample,
    result: Result,
    rows: NDArray[np.intp],
    columns: NDArray[np.intp],
    is_same_class: NDArray[np.bool_],
    wanted: Cases,
) -> Ranking:
    masks = [(result.masks or ())[row] for row in rows]
    shapes = (sample.segmentations[column] or [] for column in columns)
    truths = [to_rle(shape, sample.width, sample.height) for shape in shapes]
    # Most detections are of classes that the image does not show, and need no encoding.
    (rivals,) = np.nonzero(is_same_class.any(axis=1))
    ious = np.zeros(is_same_class.shape)
    ious[rivals] = _ious([masks[row].to_rle() for row in rivals], truths, sample.is_crowd[columns])
    scores = (result.scores if result.mask_scores is None else result.mask_scores)[rows]
    areas = np.array([mask.area for mask in masks])
    hits, counted, _ = match(ious * is_same_class, scores, areas, wanted)
    return Ranking(scores, hits, counted)


def _with_sizes(corners: NDArray[Any]) -> NDArray[np.float64]:
    """Boxes as x, y, width and height."""
    boxes = corners.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes


def _ious(found: Any, truths: Any, is_crowd: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Of boxes or RLEs. With a crowd, it is the share of the detection that lies inside."""
    if not (len(found) and len(truths)):
        return np.zeros((len(found), len(truths)))
    return np.asarray(coco_mask.iou(found, truths, is_crowd.tolist()))


def _joined(tables: list[_Table]) -> _Table:
    """One table of all rows. The list is emptied, so that its memory serves the next one."""
    columns: list[Any] = [np.concatenate(column) for column in zip(*tables, strict=True)]
    kind = type(tables[0])
    tables.clear()
    return kind(*columns)


def _rows_by_class(class_ids: NDArray[np.int32], count: int) -> list[NDArray[np.intp]]:
    # NumPy sorts integers of up to 16 bits by radix, in linear time.
    order = np.argsort(class_ids.astype(np.min_scalar_type(count)), kind="stable")
    return np.split(order, np.bincount(class_ids, minlength=count).cumsum()[:-1])
