"""RT-ODLab's YOLOv2 files, whose training arguments hold the input size."""

from collections.abc import Collection

from objdet.checkpoints.agreement import require_agreement
from objdet.checkpoints.configs.files import read_json_settings
from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import input_side, list_of, positive
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.containers.unpickling import fields
from objdet.checkpoints.keys import Keys, Rule, conv_and_norm
from objdet.checkpoints.origin import Origin
from objdet.checkpoints.recipe import Hints, Recipe, Sources, over_defaults, zoo_spec
from objdet.checkpoints.resizing import with_image_size
from objdet.errors import CheckpointError
from objdet.specs import ModelSpec, YoloV2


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


def keys_of(_: ModelSpec, __: Collection[str]) -> Keys:
    return Keys(
        [
            conv_and_norm(
                "body.backbone.stages.#.#",
                lambda stage, n: f"backbone.conv_{stage + 1}.{n}.convs",
                biased=True,
            ),
            conv_and_norm("body.squeeze", "neck.cv1.convs"),
            conv_and_norm("body.merge", "neck.cv2.convs"),
            conv_and_norm("body.class_tower.#", "head.cls_feats.{0}.convs"),
            conv_and_norm("body.box_tower.#", "head.reg_feats.{0}.convs"),
            Rule("body.classifier", "cls_pred"),
            Rule("body.objectness", "obj_pred"),
            Rule("body.deltas", "reg_pred"),
        ]
    )


ORIGIN = Origin(
    name="RT-ODLab",
    signature=r"backbone\.conv_1\.0\.convs\.|obj_preds?\.",
    refusals={r"obj_preds\.": "a YOLO other than YOLOv2"},
    read=read,
    read_as_zoo_model=read_as_zoo_model,
    keys=keys_of,
)
