"""COCO's average precision, from faster-coco-eval, one class at a time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster  # type: ignore[import-untyped]
from numpy.typing import NDArray

# IoU thresholds x recall steps x (all, small, medium, large); NaN where there is nothing to find.
Curves = NDArray[np.float64]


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


def class_curves(
    kind: Literal["bbox", "segm"],
    truths: list[dict[str, Any]],
    detections: list[dict[str, Any]],
    sizes: Sequence[tuple[int, int]],
) -> Curves:
    """One class's precision curves. `image_id` indexes `sizes`, and every detection counts.

    Classes do not affect each other, so only one class's records need to exist at a time.
    """
    used = sorted({record["image_id"] for record in (*truths, *detections)})
    images = [{"id": id_, "width": sizes[id_][0], "height": sizes[id_][1]} for id_ in used]

    def dataset(records: list[dict[str, Any]]) -> COCO:
        # Ids start at 1: to the evaluator, a match with annotation 0 is no match.
        for number, record in enumerate(records, start=1):
            record.update(id=number, category_id=1)
        made = COCO()
        made.dataset = {"images": images, "categories": [{"id": 1}], "annotations": records}
        made.createIndex()
        return made

    evaluator = COCOeval_faster(dataset(truths), dataset(detections), kind, rle_iou_max_workers=1)
    # The model has applied its own cap. COCO's 100 would count what it found beyond as missed.
    per_image = Counter(record["image_id"] for record in detections)
    evaluator.params.maxDets = [max(per_image.values(), default=1)]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = np.asarray(evaluator.eval["precision"])[:, :, 0, :, 0]
    return np.where(precision < 0, np.nan, precision)


def average(curves: Mapping[str, Curves]) -> AveragePrecision:
    stacked = 100 * np.stack(list(curves.values()))
    overall = stacked[..., 0]
    small, medium, large = (
        None if np.isnan(of_size).all() else float(np.nanmean(of_size))
        for of_size in np.moveaxis(stacked, -1, 0)[1:]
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
