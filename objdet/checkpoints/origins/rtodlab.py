"""RT-ODLab's YOLOv2 files, whose training arguments hold the input size."""

from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.containers.unpickling import fields
from objdet.checkpoints.origins.agreement import require_agreement
from objdet.checkpoints.origins.recipe import Hints, Recipe, Sources, over_defaults, zoo_spec
from objdet.checkpoints.resizing import input_side, with_image_size
from objdet.checkpoints.settings import Section, list_of, positive, read_json_settings
from objdet.errors import CheckpointError
from objdet.specs import YoloV2


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    config = Section(read_json_settings(hints.config, "a dict or a .json file with anchor_size"))
    args = Section(fields(checkpoint.extras.get("args")), "args")
    args.require(model="yolov2")
    if hints.image_size is None and "img_size" not in args:
        raise CheckpointError(
            "this RT-ODLab file does not record its input size; pass image_size= (640 unless you "
            "changed it)"
        )
    side = hints.image_size or args.get("img_size", input_side)
    spec = with_image_size(zoo_spec("yolov2_darknet19"), side)
    network = spec.network
    assert isinstance(network, YoloV2)
    shapes = config.get("anchor_size", list_of(list_of(positive, 2)), network.anchors.shapes[0])
    config.finish()
    return Recipe(
        spec.replace(network=network.replace(anchors=network.anchors.replace(shapes=[shapes]))),
        Sources.all(
            over_defaults(hints.config, "RT-ODLab"),
            architecture="the tensors' names",
            size="args.img_size in the file",
        ),
    )


def read_as_zoo_model(checkpoint: Checkpoint, hints: Hints, zoo: Recipe) -> Recipe:
    if "img_size" in fields(checkpoint.extras.get("args")):
        require_agreement(zoo.spec, read(checkpoint, hints), hints.image_size)
    return zoo
