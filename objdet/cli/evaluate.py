"""`objdet eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import objdet
from objdet.cli import options as shared
from objdet.cli.report import counted, print_table, say
from objdet.errors import ObjdetError

if TYPE_CHECKING:
    from objdet.evaluation.evaluate import Evaluation, OperatingPoint

# Published AP counts detections down to 0.05 or less.
_HIGHEST_USUAL_CUT = 0.1
_MIX_UPS_SHOWN = 10


def evaluate(
    dataset: Annotated[
        Path,
        Argument(
            help="A COCO .json, a YOLO data.yaml, or a folder of COCO, YOLO or Pascal VOC labels "
            "with their images.",
            metavar="DATASET",
        ),
    ],
    annotations: Annotated[
        Path | None,
        Argument(help="The labels, if DATASET holds only images.", metavar="[ANNOTATIONS]"),
    ] = None,
    model: shared.Model = None,
    split: Annotated[
        str | None,
        Option(help="One of the dataset's splits. [default: val, or else test]", metavar="NAME"),
    ] = None,
    results: Annotated[
        Path | None, Option(help="Score this results file, with no model.", metavar="FILE")
    ] = None,
    at: Annotated[
        float | None,
        Option(help="Give precision and recall here, not at the best threshold.", metavar="0..1"),
    ] = None,
    plots: Annotated[
        Path | None,
        Option(
            help="Draw the curves, the confusion matrix and the worst mistakes here.",
            file_okay=False,
            metavar="DIR",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    min_score: shared.MinScore = None,
    iou_threshold: shared.IouThreshold = None,
    max_detections: shared.MaxDetections = None,
    classes: shared.Classes = None,
    merge_classes: shared.MergeClasses = False,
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
    """Measure AP on a labelled dataset, and find the best threshold."""
    from objdet.options import fraction

    if at is not None:
        fraction("--at", at)
    loading = {
        "weights": weights, "config": config, "labels": labels, "image_size": image_size,
        "device": device, "precision": precision, "backend": backend, "calibration": calibration,
    }  # fmt: skip
    for name, value in ({"model": model} | loading).items() if results else ():
        if value not in (None, "auto"):
            raise ObjdetError(f"--{name.replace('_', '-')} is for a model, and --results uses none")
    load = shared.loader(model, **loading)
    evaluation = objdet.evaluate(
        results or load,
        dataset,
        annotations,
        split=split,
        batch_size=batch_size,
        min_score=min_score,
        iou_threshold=iou_threshold,
        max_detections=max_detections,
        classes=classes or None,
        merge_classes=merge_classes,
        tile=tile,
    )
    if at is None:
        # With --min-score, the figures are those of every detection that it let through.
        at = min_score if isinstance(min_score, float) else 0.0 if min_score else None
    point = evaluation.at(evaluation.best_min_score if at is None else at)
    if as_json:
        print(json.dumps(asdict(evaluation) | {"at": _plain(point)}, indent=1))
    else:
        _print_tables(evaluation, point)
    _report(evaluation, is_cut=bool(results or min_score))
    if plots:
        say(f"Drew {', '.join(map(str, evaluation.save_plots(plots, point.min_score)))}")


def _plain(point: "OperatingPoint") -> dict[str, Any]:
    return asdict(point) | {"confusion_matrix": point.confusion_matrix.tolist()}


def _print_tables(evaluation: "Evaluation", point: "OperatingPoint") -> None:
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
    print()
    _print_classes_at(point, evaluation)
    _print_mix_ups(point)
    print()
    points = {"best F1": evaluation.at(evaluation.best_min_score)}
    if point.min_score != evaluation.best_min_score:
        points["chosen"] = point
    rows = [(name, str(p.min_score), p.precision, p.recall, p.f1) for name, p in points.items()]
    print_table([("at IoU 0.5", "min_score", "precision", "recall", "F1"), *rows])


def _print_classes_at(point: "OperatingPoint", evaluation: "Evaluation") -> None:
    bests = evaluation.best_min_scores.values()
    rows = [
        (name, c.precision, c.recall, c.f1, *tallies, str(best))
        for (name, c), best in zip(point.per_class.items(), bests, strict=True)
        if any(tallies := (c.true_positives, c.false_positives, c.false_negatives))
    ]
    columns = ("precision", "recall", "F1", "right", "false", "missed", "best min_score")
    print_table([(f"class at {point.min_score}", *columns), *rows])


def _print_mix_ups(point: "OperatingPoint") -> None:
    """The confusion matrix's largest cells off its diagonal; all of it would not fit a terminal."""
    matrix, names = point.confusion_matrix[:-1, :-1], point.labels
    cells = [
        (names[row], names[column], int(matrix[row, column]))
        for row, column in zip(*matrix.nonzero(), strict=True)
        if row != column
    ]
    if worst := sorted(cells, key=lambda cell: -cell[2])[:_MIX_UPS_SHOWN]:
        print()
        print_table([("labelled as", "found as", "times"), *worst])


def _report(evaluation: "Evaluation", *, is_cut: bool) -> None:
    images, classes = counted(evaluation.images, "image"), len(evaluation.box.per_class)
    split = f" of the split {evaluation.split}" if evaluation.split else ""
    say(f"Measured on {images}{split}; classes with annotations: {classes}")
    if names := evaluation.unmatched_categories:
        say(f"Left out, as they match no class of the model: {', '.join(names)}")
    if names := evaluation.unmatched_labels:
        say(f"Classes of the model that match no category: {', '.join(names)}")
    if count := evaluation.boxes_without_masks:
        say(f"No mask AP, because of {counted(count, 'annotation')} without a mask")
    if count := evaluation.empty_boxes:
        say(f"Left out {counted(count, 'annotation')} of zero size")
    if count := evaluation.unlabelled_images:
        say(f"Took {counted(count, 'image')} without a label file to show no objects")
    if count := evaluation.unused_label_files:
        say(f"Passed over {counted(count, 'label file')} without an image")
    if is_cut and (lowest := evaluation.lowest_score or 0) > _HIGHEST_USUAL_CUT:
        say(
            f"No detection scores below {lowest:.2f}. Weaker ones would raise AP and might lower "
            "the best threshold: to include them, predict with --min-score 0.01"
        )
