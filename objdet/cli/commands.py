"""The commands. Each one names its options, and hands them to the library."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import objdet
from objdet.cli import options as shared
from objdet.cli import report
from objdet.errors import ObjdetError

_SOME_FAILED = 1
_INTERRUPTED = 130

app = Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"objdet {objdet.__version__}")
        raise Exit


@app.callback()
def _objdet(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Object detection and instance segmentation."""


@app.command(cls=shared.OnceOnlyCommand)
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


@app.command("eval", cls=shared.OnceOnlyCommand)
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
        report.print_evaluation(evaluation)
    report.report_evaluation(evaluation)


@app.command(cls=shared.OnceOnlyCommand)
def models() -> None:
    """List the zoo, with published AP on COCO."""
    rows = [
        (
            entry.name,
            *(ap and str(ap) for ap in (entry.box_ap, entry.mask_ap)),
            entry.licence,
            entry.checked,
        )
        for entry in objdet.list_models()
    ]
    report.print_table([("name", "box AP", "mask AP", "licence", "checked on"), *rows])


@app.command(cls=shared.OnceOnlyCommand)
def download(
    names: Annotated[
        list[str] | None,
        Argument(help="Zoo names; by default the default model.", metavar="MODEL"),
    ] = None,
) -> None:
    """Fetch weights for use offline, and print where they are."""
    from objdet.zoo.download import fetch
    from objdet.zoo.manifest import DEFAULT_MODEL, find_model

    for entry in [find_model(name) for name in names or [DEFAULT_MODEL]]:
        print(fetch(entry))


@app.command(cls=shared.OnceOnlyCommand)
def inspect(
    file: Annotated[str, Argument(help="A checkpoint, or a zoo name.", metavar="FILE")],
    weights: shared.Weights = None,
    config: shared.Config = None,
    labels: shared.Labels = None,
    image_size: shared.ImageSize = None,
) -> None:
    """Say what a checkpoint is, and where each fact came from."""
    from objdet.checkpoints.resolve import describe

    facts = describe(file, weights=weights, config=config, labels=labels, image_size=image_size)
    report.print_table([(what, f"{value}  [{source}]") for what, value, source in facts])


@app.command(cls=shared.OnceOnlyCommand)
def export(
    model: Annotated[str, Argument(help=shared.MODEL_HELP, metavar="MODEL")],
    output: Annotated[
        Path, Argument(help="The .onnx file to write.", dir_okay=False, metavar="OUT")
    ],
    overwrite: shared.Overwrite = False,
    min_score: shared.MinScore = None,
    iou_threshold: shared.IouThreshold = None,
    max_detections: shared.MaxDetections = None,
    weights: shared.Weights = None,
    config: shared.Config = None,
    labels: shared.Labels = None,
    image_size: shared.ImageSize = None,
) -> None:
    """Write a model as one ONNX graph, NMS included."""
    from objdet.scoring.files import check_not_input

    if output.suffix.lower() != ".onnx":
        raise ObjdetError(f"{output}: the output must end in .onnx")
    check_not_input(output, shared.model_files(model, weights, config, labels))
    if output.exists() and not overwrite:
        raise ObjdetError(f"{output} exists; pass --overwrite to replace it")
    load = shared.loader(
        model, weights=weights, config=config, labels=labels, image_size=image_size,
        device="cpu", precision="fp32", backend="torch",
    )  # fmt: skip
    from objdet.export import export_onnx

    detector = load()
    output.parent.mkdir(parents=True, exist_ok=True)
    export_onnx(
        detector,
        output,
        min_score=min_score,
        iou_threshold=iou_threshold,
        max_detections=max_detections,
    )
    print(output)
