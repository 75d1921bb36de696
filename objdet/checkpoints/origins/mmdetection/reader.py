"""From an MMDetection file and its config to a recipe."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from objdet.checkpoints.agreement import require_agreement
from objdet.checkpoints.configs.files import files_beside, read_config
from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import count, text
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.containers.unpickling import fields
from objdet.checkpoints.origins.mmdetection import networks, parts, rtmdet
from objdet.checkpoints.origins.mmdetection.backbones import USUAL_EPS, staged_backbone
from objdet.checkpoints.origins.mmdetection.config import parse_config
from objdet.checkpoints.origins.mmdetection.pipeline import read_dataset
from objdet.checkpoints.recipe import Hints, Recipe, Sources
from objdet.errors import CheckpointError
from objdet.specs import RCNN, SSD, ModelSpec, RetinaNet, RTMDet, Stretch

_VERSION_1 = "it is from MMDetection 1.x, whose box conventions objdet does not run"
_TWO_STAGE = ("FasterRCNN", "MaskRCNN", "CascadeRCNN")
_ONE_STAGE = ("RetinaNet", "RTMDet", "SingleStageDetector")
# A config as training writes it: whole, with its work_dir filled in.
_DUMPED_CONFIG = rb"(?ms)\A(?!.*^_base_)(?=.*^model = dict\()(?=.*^work_dir = )"


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    _refuse_version_1(checkpoint)
    settings, source = _find_config(checkpoint, hints)
    config = Section(settings)
    model = config.section("model")
    model.one_of("type", *_TWO_STAGE, *_ONE_STAGE)
    _refuse_version_1_heads(model)
    model.waive("init_cfg pretrained train_cfg test_cfg")
    # Early 2.x keeps the thresholds at the top level, where 3.x has its test loop.
    test = (model if "test_cfg" in model or "data" not in config else config).section("test_cfg")
    network, norm_eps = _network(model, test, checkpoint)
    is_rcnn = isinstance(network, RCNN)
    if is_rcnn:
        head = networks.by_stage(model.section("roi_head"), "bbox_head")[-1]
    else:
        head = model.section("bbox_head")
    thresholds, soft_nms = parts.final_thresholds(test.section("rcnn") if is_rcnn else test)
    preprocess, config_names = read_dataset(config, model)
    if isinstance(network, SSD) and (
        preprocess.size != Stretch(height=300, width=300) or preprocess.border
    ):
        raise CheckpointError(
            "SSD300 needs a Resize to (300, 300) with keep_ratio=False, and no Pad"
        )
    spec = ModelSpec(
        network=network,
        preprocess=preprocess,
        classes=head.get("num_classes", count, 80),
        thresholds=thresholds,
        # A box that lies wholly on the border shows nothing of the photo.
        drop_empty=preprocess.border is not None,
        norm_eps=norm_eps,
        soft_nms=soft_nms,
    )
    model.close()
    test.finish()
    recipe = Recipe(
        spec, Sources.all(source), head.name("num_classes"), _names(config_names), source
    )
    return _with_stored_names(checkpoint, recipe)


def read_as_zoo_model(checkpoint: Checkpoint, hints: Hints, zoo: Recipe) -> Recipe:
    # A 1.x SSD has the same shapes with the background first, so every class would be off by one.
    _refuse_version_1(checkpoint)
    if not (_stored_config(checkpoint) or _configs_beside(checkpoint)):
        return _with_stored_names(checkpoint, zoo)
    own = read(checkpoint, hints)
    require_agreement(zoo.spec, own, hints.image_size)
    return replace(zoo, names=own.names, names_source=own.names_source)


def _meta(checkpoint: Checkpoint) -> dict[Any, Any]:
    return fields(checkpoint.extras.get("meta"))


def _stored_config(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """The text of the config inside the file, and where it was."""
    for key in ("cfg", "config"):
        if isinstance(stored := _meta(checkpoint).get(key), str) and stored.strip():
            return stored, f"the file's meta[{key!r}]"
    return None


def _configs_beside(checkpoint: Checkpoint) -> list[Path]:
    return files_beside(checkpoint.path, (".py",), _DUMPED_CONFIG)


def _find_config(checkpoint: Checkpoint, hints: Hints) -> tuple[dict[str, Any], str]:
    """The config's variables, and where it was."""
    if hints.config and isinstance(hints.config, dict):
        return hints.config, "config="
    if isinstance(hints.config, dict):
        raise CheckpointError("MMDetection has no defaults; config= takes the training config")
    if hints.config is None and (stored := _stored_config(checkpoint)):
        return parse_config(*stored), stored[1]
    paths = [hints.config] if hints.config else _configs_beside(checkpoint)
    if len(paths) > 1:
        raise CheckpointError(
            f"several configs lie beside it ({', '.join(path.name for path in paths)}); pass the "
            "file as the model, and its own as config="
        )
    if paths:
        return parse_config(read_config(paths[0]), str(paths[0])), str(paths[0])
    raise CheckpointError(
        "this MMDetection file has no config inside; pass config= (the .py file that training "
        "wrote into its work_dir), or, if you changed only the classes, load it into a zoo model, "
        'as in objdet.load("mask_rcnn_resnet50_mmdet", weights=...)'
    )


def _network(
    model: Section, test: Section, checkpoint: Checkpoint
) -> tuple[RCNN | RetinaNet | RTMDet | SSD, float]:
    """The network, and the epsilon of any BatchNorm that its spec leaves out."""
    is_two_stage = model.get("type", text) in _TWO_STAGE
    if not is_two_stage and model.section("backbone").get("type", text) == "SSDVGG":
        return networks.ssd(model, test), USUAL_EPS
    if not is_two_stage and model.section("bbox_head").get("type", text).startswith("RTMDet"):
        return rtmdet.rtmdet(model, test), USUAL_EPS
    backbone, norm_eps = staged_backbone(model, checkpoint.tensors)
    build = networks.rcnn if is_two_stage else networks.retinanet
    return build(model, test, backbone), norm_eps


def _refuse_version_1(checkpoint: Checkpoint) -> None:
    # Before 2.0, an R-CNN's box head lay beside its RPN, and not in `roi_head`.
    if {"rpn_head", "bbox_head"} <= {key.partition(".")[0] for key in checkpoint.tensors}:
        raise CheckpointError(_VERSION_1)
    version = _meta(checkpoint).get("mmdet_version")
    if isinstance(version, str) and re.match(r"[01]\.", version):
        raise CheckpointError(_VERSION_1)


def _refuse_version_1_heads(model: Section) -> None:
    for key in ("rpn_head", "bbox_head"):
        if key in model and any(
            name in model.section(key) for name in ("anchor_strides", "target_stds")
        ):
            raise CheckpointError(_VERSION_1)


def _with_stored_names(checkpoint: Checkpoint, recipe: Recipe) -> Recipe:
    meta = _meta(checkpoint)
    dataset = fields(meta.get("dataset_meta"))
    places = {
        "meta['dataset_meta']": dataset.get("classes", dataset.get("CLASSES")),
        "meta['CLASSES']": meta.get("CLASSES"),
    }
    for place, value in places.items():
        if names := _names(value):
            return replace(recipe, names=names, names_source=f"the file's {place}")
    return recipe


def _names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and not re.search(r"[/\\]|\.txt$", value):
        return (value,)  # `classes = ("balloon")`, with its comma forgotten.
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        return tuple(value)
    return ()
