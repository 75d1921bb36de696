"""`objdet.load`: from a name or a file to a `Detector`."""

from os import PathLike

from objdet.checkpoints.resolve import resolve
from objdet.checkpoints.transformers import is_transformers_model, resolve_transformers
from objdet.detector import Detector
from objdet.labels import LabelSource
from objdet.runtime.target import Backend, Precision, Target


def load(
    model: str | PathLike[str],
    *,
    weights: str | PathLike[str] | None = None,
    config: str | PathLike[str] | None = None,
    labels: LabelSource | None = None,
    image_size: int | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    backend: Backend = "auto",
    calibration: str | PathLike[str] | None = None,
) -> Detector:
    """Load a zoo model by name, a checkpoint by path, or `hf:ID_OR_FOLDER`.

    `weights` puts a local file in a zoo architecture, and `config` names a checkpoint's training
    config. `labels` is a list of class names, a text file of them, or a COCO annotation file.
    `image_size` is the side of a square input, or else the shorter side. `precision="int8"` needs
    `calibration`, a folder of typical images.
    """
    target = Target(str(device), precision, backend, calibration)
    target.settle()  # A missing device is reported before any download.
    find = resolve_transformers if is_transformers_model(model) else resolve
    parts = find(model, weights=weights, config=config, labels=labels, image_size=image_size)
    return Detector(parts, target)
