"""`objdet predict`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import objdet
from objdet.cli import options as shared
from objdet.cli import report

_SOME_FAILED = 1
_INTERRUPTED = 130


def predict(
    sources: Annotated[
        list[str],
        Argument(help="Images, videos, folders, patterns or .txt lists.", metavar="SOURCE"),
    ],
    model: shared.Model = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A .jsonl, COCO .json, .csv or .parquet file, which resumes. Without it, JSON "
            "Lines go to standard output.",
            metavar="FILE",
        ),
    ] = None,
    draw: Annotated[Path | None, Option(help="Write annotated copies here.", metavar="DIR")] = None,
    yolo: Annotated[Path | None, Option(help="Write YOLO label files here.", metavar="DIR")] = None,
    overwrite: shared.Overwrite = False,
    min_score: shared.MinScore = None,
    iou_threshold: shared.IouThreshold = None,
    max_detections: shared.MaxDetections = None,
    classes: shared.Classes = None,
    tile: shared.Tile = None,
    batch_size: shared.BatchSize = None,
    stride: Annotated[int, shared.count("Score every Nth frame of a video.")] = 1,
    pages: Annotated[
        bool, Option("--pages", help="Score every page of a TIFF or an animation.")
    ] = False,
    weights: shared.Weights = None,
    config: shared.Config = None,
    labels: shared.Labels = None,
    image_size: shared.ImageSize = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    backend: shared.Backend = "auto",
    calibration: shared.Calibration = None,
    ray: Annotated[bool, Option("--ray", help="Score on a local Ray.")] = False,
    ray_address: Annotated[
        str | None, Option(help="Score on this Ray cluster.", metavar="ADDRESS")
    ] = None,
    ray_workers: Annotated[int | None, shared.count("Ray actors, each with a model.")] = None,
) -> None:
    """Find the objects in images and videos."""
    from objdet.scoring.files import check_not_input

    if output:
        check_not_input(output, shared.model_files(model, weights, config, labels))
    load = shared.loader(
        model, weights=weights, config=config, labels=labels, image_size=image_size,
        device=device, precision=precision, backend=backend, calibration=calibration,
    )  # fmt: skip
    stdout = sys.stdout
    try:
        # Standard output is for rows alone, and Ray would print its notices there.
        with redirect_stdout(sys.stderr):
            summary = objdet.score_folder(
                load,
                sources,
                output or stdout.buffer,
                draw=draw,
                yolo=yolo,
                overwrite=overwrite,
                batch_size=batch_size,
                min_score=min_score,
                iou_threshold=iou_threshold,
                max_detections=max_detections,
                classes=classes or None,
                tile=tile,
                stride=stride,
                pages=pages,
                ray=ray,
                ray_address=ray_address,
                ray_workers=ray_workers,
                progress=bool(output) or not stdout.isatty(),
            )
    except KeyboardInterrupt:
        again = "the same command without --overwrite" if overwrite else "the same command"
        report.say(f"objdet: interrupted; {again} carries on" if output else "objdet: interrupted")
        raise Exit(_INTERRUPTED) from None
    report.report_summary(summary)
    if summary.failures:
        raise Exit(_SOME_FAILED)
