"""RT-ODLab's YOLOv2 files, whose training arguments hold the input size."""

from objdet.checkpoints.origins.recipe import Hints, Recipe, Sources, zoo_spec
from objdet.checkpoints.reading import Checkpoint
from objdet.checkpoints.resizing import check_image_size, with_image_size
from objdet.checkpoints.settings import Section, count
from objdet.checkpoints.unpickling import fields
from objdet.errors import CheckpointError


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    if hints.config:
        raise CheckpointError("RT-ODLab's config is Python, which is never run; drop config=")
    args = Section(fields(checkpoint.extras.get("args")), "args")
    args.require(model="yolov2")
    if hints.image_size is None and "img_size" not in args:
        raise CheckpointError(
            "this RT-ODLab file does not record its input size; pass image_size= (640 unless you "
            "changed it)"
        )
    side = hints.image_size or check_image_size(args.get("img_size", count))
    return Recipe(
        with_image_size(zoo_spec("yolov2_darknet19"), side),
        Sources.all(
            "RT-ODLab's defaults: the file does not say",
            architecture="the tensors' names",
            size="args.img_size in the file",
        ),
    )
