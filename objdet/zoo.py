"""`objdet.load`: from a name or a file to a `Detector`."""

from os import PathLike

import torch

from objdet.checkpoints.resolve import ConfigSource, resolve
from objdet.detector import Detector
from objdet.labels import LabelSource
from objdet.runtime.target import Backend, Precision, Target


def load(
    model: str | PathLike[str],
    *,
    weights: str | PathLike[str] | None = None,
    config: ConfigSource | None = None,
    labels: LabelSource | None = None,
    image_size: int | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    backend: Backend = "auto",
    calibration: str | PathLike[str] | None = None,
) -> Detector:
    """Load a zoo model by name, a checkpoint by path, or `hf:ID_OR_FOLDER`.

    `weights` puts a local file in a zoo architecture, and `config` is a checkpoint's training
    config: a file, a dict, or "defaults" for a torchvision model built with no other arguments.
    `labels` is a list of class names, a text file of them, or a COCO annotation file.
    `image_size` is the side of a square input, or else the shorter side. `precision="int8"` needs
    `calibration`, a folder of typical images.
    """
    target = Target(str(device), precision, backend, calibration)
    target.settle()  # A missing device is reported before any download.
    parts = resolve(model, weights=weights, config=config, labels=labels, image_size=image_size)
    with torch.device("cpu"):  # Whatever default device the application has set.
        return Detector(parts, target)
