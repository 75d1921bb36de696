"""`objdet export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from objdet.cli import options as shared
from objdet.errors import ObjdetError


def export(
    model: Annotated[str, Argument(help=shared.MODEL_HELP, metavar="MODEL")],
    output: Annotated[
        Path, Argument(help="The .onnx file to write.", dir_okay=False, metavar="OUT")
    ],
    overwrite: shared.Overwrite = False,
    min_score: shared.OneMinScore = None,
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
