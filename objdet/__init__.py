"""Object detection and instance segmentation in one line.

>>> result = objdet.load("yolact_resnet101").predict("street.jpg")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from objdet.errors import CheckpointError, DownloadError, ImageError, ObjdetError

if TYPE_CHECKING:
    from objdet import export as export
    from objdet.detector import Detector, load
    from objdet.evaluation.evaluate import evaluate
    from objdet.images import read_image
    from objdet.results import Box, Detection, Result
    from objdet.results.masks import Mask
    from objdet.scoring.folder import score_folder
    from objdet.video import read_frames
    from objdet.zoo.manifest import ModelEntry, list_models

__version__ = "0.1.0"

__all__ = [
    "Box",
    "CheckpointError",
    "Detection",
    "Detector",
    "DownloadError",
    "ImageError",
    "Mask",
    "ModelEntry",
    "ObjdetError",
    "Result",
    "evaluate",
    "list_models",
    "load",
    "read_frames",
    "read_image",
    "score_folder",
]

# Names are imported on first use, so that `import objdet` does not wait for torch.
_HOMES = {
    "Box": "results",
    "Detection": "results",
    "Detector": "detector",
    "Mask": "results",
    "ModelEntry": "zoo.manifest",
    "Result": "results",
    "evaluate": "evaluation.evaluate",
    "list_models": "zoo.manifest",
    "load": "detector",
    "read_frames": "video",
    "read_image": "images",
    "score_folder": "scoring.folder",
}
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
