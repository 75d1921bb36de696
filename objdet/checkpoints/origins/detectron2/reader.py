"""From a Detectron2 file and its config to a recipe. Defaults are those of its `defaults.py`."""

import os
from dataclasses import replace

from objdet.checkpoints.agreement import require_agreement
from objdet.checkpoints.configs.files import Config
from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import (
    count,
    fraction,
    integer,
    number,
    positive,
    three,
)
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.containers.unpickling import fields
from objdet.checkpoints.origins.detectron2 import networks
from objdet.checkpoints.origins.detectron2.buffers import check_buffers
from objdet.checkpoints.origins.detectron2.config import configs_beside, load_config
from objdet.checkpoints.recipe import Hints, Recipe, Sources, config_source, thresholds
from objdet.checkpoints.resizing import LARGEST_SIDE
from objdet.errors import CheckpointError
from objdet.specs import (
    Fit,
    ModelSpec,
    Preprocess,
)

_RCNN_GROUPS = "PROPOSAL_GENERATOR RPN ROI_HEADS ROI_BOX_HEAD ROI_MASK_HEAD"
_WAYS_TO_LOAD = (
    "pass config= (a file with the text of cfg.dump()), or, if you changed only the classes, load "
    'it into a zoo model, as in objdet.load("mask_rcnn_resnet50_detectron2", weights=...)'
)


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    if hints.config == {}:
        raise CheckpointError(f"Detectron2's defaults describe no whole model; {_WAYS_TO_LOAD}")
    recipe = _own_recipe(checkpoint) if hints.config is None else _recipe(hints.config)
    if recipe is None:
        # A config.yaml that did not look like a config has a fault worth naming.
        usual = checkpoint.path.with_name("config.yaml")
        if not os.path.exists(usual):  # noqa: PTH110
            raise CheckpointError(
                "a Detectron2 file records neither its pre-processing nor its anchors, and there "
                f"is no config.yaml beside it; {_WAYS_TO_LOAD}"
            )
        recipe = _recipe(usual)
    check_buffers(checkpoint.tensors, recipe)
    return recipe


def read_as_zoo_model(checkpoint: Checkpoint, hints: Hints, zoo: Recipe) -> Recipe:
    if own := _own_recipe(checkpoint):
        require_agreement(zoo.spec, own, hints.image_size)
    check_buffers(checkpoint.tensors, zoo)
    return zoo


def _own_recipe(checkpoint: Checkpoint) -> Recipe | None:
    """What the config in or beside a file says, if there is one."""
    for key in ("cfg", "config"):
        if "MODEL" in (stored := fields(checkpoint.extras.get(key))):
            return replace(_recipe(stored), sources=Sources.all(f"the file's {key!r}"))
    paths = configs_beside(checkpoint.path)
    recipes = [_recipe(path) for path in paths]
    if len({recipe.spec for recipe in recipes}) > 1:
        raise CheckpointError(
            f"the configs beside it disagree ({', '.join(path.name for path in paths)}); pass the "
            "file as the model, and its own as config="
        )
    return recipes[0] if recipes else None


def _recipe(source: Config) -> Recipe:
    config = Section(load_config(source))
    config.require(VERSION=2)
    model, test = config.section("MODEL"), config.section("TEST", optional=True)
    is_rcnn = model.choose(
        "META_ARCHITECTURE", {"GeneralizedRCNN": True, "RetinaNet": False}, "GeneralizedRCNN"
    )
    model.require(KEYPOINT_ON=False, LOAD_PROPOSALS=False)
    model.waive("DEVICE WEIGHTS PANOPTIC_FPN ROI_BOX_CASCADE_HEAD ROI_KEYPOINT_HEAD SEM_SEG_HEAD")
    model.waive("RETINANET" if is_rcnn else f"MASK_ON {_RCNN_GROUPS}")
    test.section("AUG", optional=True).require(ENABLED=False)
    network = networks.rcnn(model) if is_rcnn else networks.retinanet(model)
    head = model.section("ROI_HEADS" if is_rcnn else "RETINANET", optional=True)
    spec = ModelSpec(
        network=network,
        preprocess=_preprocess(config.section("INPUT", optional=True), model),
        classes=head.get("NUM_CLASSES", count, 80),
        thresholds=thresholds(
            head.get("SCORE_THRESH_TEST", fraction, 0.05),
            head.get("NMS_THRESH_TEST", fraction, 0.5),
            test.get("DETECTIONS_PER_IMAGE", count, 100),
        ),
        drop_empty=True,
    )
    model.finish()
    return Recipe(spec, Sources.all(config_source(source)), head.name("NUM_CLASSES"))


def _preprocess(inputs: Section, model: Section) -> Preprocess:
    shorter = inputs.get("MIN_SIZE_TEST", integer, 800)
    longer = inputs.get("MAX_SIZE_TEST", lambda value: integer(positive(value)), 1333)
    if not 0 <= shorter <= LARGEST_SIDE:
        inputs.refuse("MIN_SIZE_TEST", f"it must be from 0 to {LARGEST_SIDE}")
    return Preprocess(
        size=Fit(shorter=shorter, longer=longer, rounding="two_step") if shorter else None,
        filter="pillow",
        channels=inputs.choose("FORMAT", {"BGR": "bgr", "RGB": "rgb"}, "BGR"),
        mean=model.get("PIXEL_MEAN", three(number), (103.53, 116.28, 123.675)),
        std=model.get("PIXEL_STD", three(positive), (1.0, 1.0, 1.0)),
        pad_to=32,
    )
