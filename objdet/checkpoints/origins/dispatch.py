"""Handing a user's file to its origin's module."""

from objdet.checkpoints.origins import detectron2, mmdetection, rtodlab, torchvision, yolact
from objdet.checkpoints.origins.recipe import Hints, Recipe, Sources, entry_spec
from objdet.checkpoints.reading import Checkpoint
from objdet.errors import CheckpointError
from objdet.manifest import ModelEntry
from objdet.specs import Origin

_READERS = {
    "detectron2": detectron2.read,
    "mmdetection": mmdetection.read,
    "rtodlab": rtodlab.read,
    "torchvision": torchvision.read,
    "yolact": yolact.read,
}


def own_recipe(origin: Origin, checkpoint: Checkpoint, hints: Hints) -> Recipe:
    """How to run a file, judging by the file and its config."""
    if origin == "transformers":
        raise CheckpointError(
            'it is from transformers; load its folder as "hf:FOLDER", or, if it is a DETR with '
            'ResNet-50, use objdet.load("detr_resnet50", weights=...)'
        )
    return _READERS[origin](checkpoint, hints)


def zoo_recipe(entry: ModelEntry, checkpoint: Checkpoint) -> Recipe:
    """How to run a file that, on the user's word, is a zoo model with other classes."""
    spec, sources = entry_spec(entry), Sources.all(f"the zoo's {entry.name}")
    if entry.origin == "torchvision":
        spec = spec.replace(norm_eps=torchvision.norm_eps(checkpoint.tensors))
    if entry.origin == "mmdetection":
        return mmdetection.with_zoo_spec(checkpoint, Recipe(spec, sources))
    return Recipe(spec, sources)
