"""`objdet eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import objdet
from objdet.cli import options as shared
from objdet.cli.report import counted, print_table, say

if TYPE_CHECKING:
    from objdet.evaluation.evaluate import Evaluation


def evaluate(
    images: Annotated[Path, Argument(help="The folder of images.", metavar="IMAGES")],
    annotations: Annotated[Path, Argument(help="A COCO annotation file.", metavar="ANNOTATIONS")],
    model: shared.Model = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    min_score: shared.MinScore = None,
    iou_threshold: shared.IouThreshold = None,
    max_detections: shared.MaxDetections = None,
    classes: shared.Classes = None,
    tile: shared.Tile = None,
    batch_size: shared.BatchSize = None,
    weights: shared.Weights = None,
    config: shared.Config = None,
    labels: shared.Labels = None,
    image_size: shared.ImageSize = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    backend: shared.Backend = "auto",
    calibration: shared.Calibration = None,
) -> None:
    """Measure COCO box and mask AP, at the model's published settings."""
    load = shared.loader(
        model, weights=weights, config=config, labels=labels, image_size=image_size,
        device=device, precision=precision, backend=backend, calibration=calibration,
    )  # fmt: skip
    evaluation = objdet.evaluate(
        load,
        images,
        annotations,
        batch_size=batch_size,
        min_score=min_score,
        iou_threshold=iou_threshold,
        max_detections=max_detections,
        classes=classes or None,
        tile=tile,
    )
    if as_json:
        print(json.dumps(asdict(evaluation), indent=1))
    else:
        _print_evaluation(evaluation)
    _report_evaluation(evaluation)


def _print_evaluation(evaluation: "Evaluation") -> None:
    kinds = {"box": evaluation.box} | ({"mask": evaluation.mask} if evaluation.mask else {})
    overall = [
        (kind, ap.ap, ap.ap50, ap.ap75, ap.small, ap.medium, ap.large) for kind, ap in kinds.items()
    ]
    print_table([("", "AP", "AP50", "AP75", "small", "medium", "large"), *overall])
    print()
    per_class = [
        (name, *(ap.per_class[name] for ap in kinds.values())) for name in evaluation.box.per_class
    ]
    print_table([("class", *(f"{kind} AP" for kind in kinds)), *per_class])


def _report_evaluation(evaluation: "Evaluation") -> None:
    classes = len(evaluation.box.per_class)
    say(f"Measured on {counted(evaluation.images, 'image')}; classes with annotations: {classes}")
    if names := evaluation.unmatched_categories:
        say(f"Left out, as they match no class of the model: {', '.join(names)}")
    if names := evaluation.unmatched_labels:
        say(f"Classes of the model that match no category: {', '.join(names)}")
    if count := evaluation.boxes_without_masks:
        say(f"No mask AP, because of {counted(count, 'annotation')} without a mask")
