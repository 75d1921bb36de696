"""`objdet train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import objdet
from objdet.cli import options as shared
from objdet.cli.report import say

_DATASET_HELP = (
    "A COCO .json, a YOLO data.yaml, or a folder of COCO, YOLO or Pascal VOC labels with their "
    "images."
)


def train(
    dataset: Annotated[Path, Argument(help=_DATASET_HELP, metavar="DATASET")],
    output: Annotated[
        Path,
        Option("--output", "-o", help="The run's folder.", file_okay=False, metavar="DIR"),
    ],
    model: shared.Model = None,
    minutes: Annotated[
        float | None,
        Option(help="Fit the run to this time. [default: 10, without --epochs]", metavar="TIME"),
    ] = None,
    epochs: Annotated[int | None, shared.count("Fit the run to N passes over the images.")] = None,
    image_size: shared.ImageSize = None,
    validation: Annotated[
        Path | None,
        Option(help="Another dataset, to choose the best model on.", metavar="DATASET"),
    ] = None,
    batch_size: Annotated[int | None, shared.count("Images in one step. [default: 4]")] = None,
    learning_rate: Annotated[
        float | None, Option(help="Adam's highest rate. [default: 0.0002]", metavar="RATE")
    ] = None,
    no_augment: Annotated[
        bool, Option("--no-augment", help="Leave the images as they are.")
    ] = False,
    no_mirror: Annotated[
        bool, Option("--no-mirror", help="For when left and right matter.")
    ] = False,
    seed: Annotated[int, Option(help="Of the images' order and changes.", min=0, metavar="N")] = 0,
    overwrite: shared.Overwrite = False,
    weights: shared.Weights = None,
    config: shared.Config = None,
    labels: shared.Labels = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
) -> None:
    """Fine-tune a model on your labelled images."""
    name = shared.model_name(model)
    given: dict[str, Any] = {"batch_size": batch_size, "learning_rate": learning_rate}
    options = {key: value for key, value in given.items() if value is not None}
    options |= {"device": device, "precision": precision}
    try:
        objdet.train(
            name, dataset, output, epochs=epochs, minutes=minutes, image_size=image_size,
            validation=validation, augment=not no_augment, mirror=not no_mirror, seed=seed,
            overwrite=overwrite, weights=weights, config=config, labels=labels, **options,
        )  # fmt: skip
    except KeyboardInterrupt:
        say(f"Stopped; the same command{' without --overwrite' * overwrite} resumes the run")
        raise
    print(output / "model.safetensors")
