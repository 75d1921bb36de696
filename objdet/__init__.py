"""Object detection and instance segmentation in one line.

>>> result = objdet.load("yolact_resnet101").predict("street.jpg")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from objdet.errors import CheckpointError, DownloadError, ImageError, ObjdetError

if TYPE_CHECKING:
    from objdet import export as export
    from objdet.detector import Detector, load
    from objdet.evaluation.average_precision import AveragePrecision
    from objdet.evaluation.evaluate import evaluate
    from objdet.evaluation.report import Evaluation
    from objdet.evaluation.thresholds import OperatingPoint
    from objdet.images import Frame, ImageSource, count_pages, read_image, read_pages
    from objdet.results import Box, Detection, Result
    from objdet.results.masks import Mask, Rle
    from objdet.scoring.folder import score_folder
    from objdet.scoring.summary import Failure, Summary
    from objdet.specs import Thresholds
    from objdet.training.run import train
    from objdet.video import VideoWriter, read_frames
    from objdet.zoo.manifest import ModelEntry, list_models

__version__ = "0.2.0"

__all__ = [
    "AveragePrecision",
    "Box",
    "CheckpointError",
    "Detection",
    "Detector",
    "DownloadError",
    "Evaluation",
    "Failure",
    "Frame",
    "ImageError",
    "ImageSource",
    "Mask",
    "ModelEntry",
    "ObjdetError",
    "OperatingPoint",
    "Result",
    "Rle",
    "Summary",
    "Thresholds",
    "VideoWriter",
    "count_pages",
    "evaluate",
    "list_models",
    "load",
    "read_frames",
    "read_image",
    "read_pages",
    "score_folder",
    "train",
]

# Names are imported on first use, so that `import objdet` does not wait for torch.
_MODULES = {
    "detector": ("Detector", "load"),
    "evaluation.average_precision": ("AveragePrecision",),
    "evaluation.evaluate": ("evaluate",),
    "evaluation.report": ("Evaluation",),
    "evaluation.thresholds": ("OperatingPoint",),
    "images": ("Frame", "ImageSource", "count_pages", "read_image", "read_pages"),
    "results": ("Box", "Detection", "Result"),
    "results.masks": ("Mask", "Rle"),
    "scoring.folder": ("score_folder",),
    "scoring.summary": ("Failure", "Summary"),
    "specs": ("Thresholds",),
    "training.run": ("train",),
    "video": ("VideoWriter", "read_frames"),
    "zoo.manifest": ("ModelEntry", "list_models"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
_SUBPACKAGES = ("errors", "export", "images", "scoring", "video")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return import_module(f"objdet.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'objdet' has no attribute {name!r}")
        return getattr(import_module(f"objdet.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
