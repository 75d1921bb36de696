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
            "Lines go to standard output, or a table if that is a terminal.",
            metavar="FILE",
        ),
    ] = None,
    draw: Annotated[Path | None, Option(help="Write annotated copies here.", metavar="DIR")] = None,
    yolo: Annotated[Path | None, Option(help="Write YOLO label files here.", metavar="DIR")] = None,
    polygons: Annotated[
        bool, Option("--polygons", help="Write masks as polygons, for --yolo and COCO .json.")
    ] = False,
    overwrite: shared.Overwrite = False,
    min_score: shared.MinScore = None,
    iou_threshold: shared.IouThreshold = None,
    max_detections: shared.MaxDetections = None,
    classes: shared.Classes = None,
    merge_classes: shared.MergeClasses = False,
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
    from objdet.cli.row_tables import RowPrinter
    from objdet.scoring.drawings import drawing_name
    from objdet.scoring.files import check_not_input

    if output:
        check_not_input(output, shared.model_files(model, weights, config, labels))
    load = shared.loader(
        model, weights=weights, config=config, labels=labels, image_size=image_size,
        device=device, precision=precision, backend=backend, calibration=calibration,
    )  # fmt: skip
    stdout = sys.stdout
    photo = None if pages else _only_photo(sources)
    is_for_reading = output is None and stdout.isatty()
    stream = RowPrinter(stdout, in_detail=bool(photo)) if is_for_reading else stdout.buffer
    try:
        # Standard output is for rows alone, and Ray would print its notices there.
        with redirect_stdout(sys.stderr):
            summary = objdet.score_folder(
                load,
                sources,
                output or stream,
                draw=draw,
                yolo=yolo,
                polygons=polygons,
                overwrite=overwrite,
                batch_size=batch_size,
                min_score=min_score,
                iou_threshold=iou_threshold,
                max_detections=max_detections,
                classes=classes or None,
                merge_classes=merge_classes,
                tile=tile,
                stride=stride,
                pages=pages,
                ray=ray,
                ray_address=ray_address,
                ray_workers=ray_workers,
                progress=not (is_for_reading or photo),
            )
    except KeyboardInterrupt:
        again = "the same command without --overwrite" if overwrite else "the same command"
        report.say(f"objdet: interrupted; {again} carries on" if output else "objdet: interrupted")
        raise Exit(_INTERRUPTED) from None
    report.report_summary(summary, with_counts=not (is_for_reading and photo))
    if output:
        report.say(f"The results are in {output}")
    if summary.scored or summary.resumed:
        if draw and photo and not summary.failures:
            report.say(f"The drawing is {draw / drawing_name(photo)}")
        elif draw and not photo:
            report.say(f"The drawings are in {draw}")
        if yolo:
            report.say(f"The YOLO labels are in {yolo}")
    if summary.failures:
        raise Exit(_SOME_FAILED)


def _only_photo(sources: list[str]) -> str | None:
    """The file's name, if the sources are one image and no more."""
    from objdet.files.paths import expand_home
    from objdet.scoring.sources import LIST_SUFFIXES, is_video

    path = expand_home(sources[0])
    is_file = len(sources) == 1 and path.exists() and not path.is_dir()
    holds_several = is_video(path.name) or path.suffix.lower() in LIST_SUFFIXES
    return path.name if is_file and not holds_several else None
