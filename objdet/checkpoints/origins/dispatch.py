"""Handing a user's file to its origin's module."""

from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origins import detectron2, detr, mmdetection, rtodlab, torchvision, yolact
from objdet.checkpoints.origins.recipe import Hints, Recipe, Sources, entry_spec
from objdet.errors import CheckpointError
from objdet.specs import Origin
from objdet.zoo.manifest import ModelEntry

_READERS = {
    "detectron2": detectron2.read,
    "mmdetection": mmdetection.read,
    "rtodlab": rtodlab.read,
    "torchvision": torchvision.read,
    "yolact": yolact.read,
}
_ZOO_READERS = {
    "detectron2": detectron2.read_as_zoo_model,
    "mmdetection": mmdetection.read_as_zoo_model,
    "rtodlab": rtodlab.read_as_zoo_model,
    "torchvision": torchvision.read_as_zoo_model,
    "transformers": detr.read_as_zoo_model,
    "yolact": yolact.read_as_zoo_model,
}


def own_recipe(origin: Origin, checkpoint: Checkpoint, hints: Hints) -> Recipe:
    """How to run a file, judging by the file and its config."""
    if origin == "transformers":
        raise CheckpointError(
            'it is from transformers; load its folder as "hf:FOLDER", or, if it is a DETR with '
            'ResNet-50, use objdet.load("detr_resnet50", weights=...)'
        )
    return _READERS[origin](checkpoint, hints)


def zoo_recipe(entry: ModelEntry, checkpoint: Checkpoint, hints: Hints) -> Recipe:
    """How to run a file that, on the user's word, is a zoo model with other classes.

    Whatever the file, or a config beside it, says of its settings must bear that out.
    """
    recipe = Recipe(entry_spec(entry), Sources.all(f"the zoo's {entry.name}"))
    return _ZOO_READERS[entry.origin](checkpoint, hints, recipe)
