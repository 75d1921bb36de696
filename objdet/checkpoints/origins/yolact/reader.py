"""From a YOLACT file, and the config that its name begins with, to a recipe."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from objdet.checkpoints.agreement import require_agreement
from objdet.checkpoints.configs.files import read_json_settings
from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import count, flag, fraction, input_side, is_list, per_level
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origins.yolact.keys import STAGES
from objdet.checkpoints.recipe import Hints, Recipe, Sources, over_defaults, thresholds, zoo_spec
from objdet.checkpoints.resizing import with_image_size
from objdet.checkpoints.shapes import checked_anchors, resnet, shape
from objdet.errors import CheckpointError
from objdet.specs import Anchors, Darknet53, ModelSpec, ResNet, Yolact

# Upstream's configs, by the zoo model that has their size and anchors.
_CONFIGS = {
    "yolact_base": "yolact_resnet101",
    "yolact_darknet53": "yolact_darknet53",
    "yolact_im400": "yolact_resnet101",
    "yolact_im700": "yolact_resnet101_700",
    "yolact_plus_base": "yolact_plus_resnet101",
    "yolact_plus_resnet50": "yolact_plus_resnet50",
    "yolact_resnet50": "yolact_resnet50",
    "yolact_resnet50_pascal": "yolact_resnet50",
}
_CONFIG_FORMS = (
    f"the name of the config that yours is a copy of ({', '.join(_CONFIGS)}) or a dict or a .json "
    'file of the fields that you changed, such as {"max_size": 640}'
)
_HEAD = "prediction_layers.0"


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    tensors = checkpoint.tensors
    per_cell = max(1, shape(tensors, f"{_HEAD}.bbox_layer.weight")[0] // 4)
    name = str(hints.config).removesuffix("_config")
    if name in _CONFIGS:
        config, source = Section({}), f"{name}, named by config="
    else:
        config = Section(read_json_settings(hints.config, _CONFIG_FORMS))
        name, source = _base_config(checkpoint, hints, config, per_cell)
    spec, network = _stock(name)
    config.require(preserve_aspect_ratio=False)
    backbone = _backbone(tensors)
    network = network.replace(
        backbone=backbone,
        anchors=_anchors(config, network.anchors, per_cell),
        top_k=config.get("nms_top_k", count, network.top_k),
        prototypes=shape(tensors, f"{_HEAD}.mask_layer.weight")[0] // per_cell,
        rescore=any(key.startswith("maskiou_net.") for key in tensors),
    )
    limits = thresholds(
        config.get("nms_conf_thresh", fraction, spec.thresholds.eval_min_score),
        config.get("nms_thresh", fraction, spec.thresholds.iou_threshold),
        config.get("max_num_detections", count, spec.thresholds.max_detections),
    )
    # Normalisation goes with the backbone, whatever the config.
    pixels = zoo_spec("yolact_darknet53" if isinstance(backbone, Darknet53) else "yolact_resnet50")
    spec = spec.replace(
        network=network,
        preprocess=pixels.preprocess.replace(size=spec.preprocess.size),
        thresholds=limits,
        evaluation=limits.replace(min_score=0.0),
    )
    if side := config.get("max_size", input_side, None):
        spec = with_image_size(spec, side)
    config.finish()
    sources = Sources.all(
        source, architecture="the tensors' shapes", preprocessing="the backbone's kind"
    )
    return Recipe(spec, sources)


def read_as_zoo_model(checkpoint: Checkpoint, hints: Hints, zoo: Recipe) -> Recipe:
    if _config_name(checkpoint) in _CONFIGS:
        require_agreement(zoo.spec, read(checkpoint, hints), hints.image_size)
    return zoo


def _config_name(checkpoint: Checkpoint) -> str:
    return re.sub(r"_\d+_\d+(_interrupt)?$", "", checkpoint.path.stem)


def _base_config(
    checkpoint: Checkpoint, hints: Hints, config: Section, per_cell: int
) -> tuple[str, str]:
    """The upstream config to start from, and what chose it."""
    name = _config_name(checkpoint)
    if name in _CONFIGS:
        return name, (
            over_defaults(hints.config, name) if hints.config else f"{name}, in the file's name"
        )
    if hints.image_size is None and "max_size" not in config:
        raise CheckpointError(
            "a YOLACT file records neither its input size (max_size) nor its anchors, and its "
            "name is not that of a known config; pass image_size= (550 unless you changed it), or "
            f"as config= {_CONFIG_FORMS}; or load it into a zoo model, as in "
            'objdet.load("yolact_resnet50", weights=...)'
        )
    # YOLACT++ has three sizes at each of the three ratios, where YOLACT has one.
    name = "yolact_plus_base" if per_cell == 9 else "yolact_base"
    scaled = f"yolact_im{hints.image_size}"
    if name == "yolact_base" and hints.config is None and scaled in _CONFIGS:
        raise CheckpointError(
            f"image_size={hints.image_size} does not tell its anchors, since {scaled} scales them "
            f'too; pass config="{scaled}", or config="yolact_base" if only the size was changed'
        )
    return name, over_defaults(hints.config, name)


def _anchors(config: Section, stock: Anchors, per_cell: int) -> Anchors:
    def ratios(value: Any) -> list[list[float]]:
        """Upstream nests each level's list once more, and divides width by height."""
        if is_list(value) and all(_is_nested(level) for level in value):
            value = [level[0] for level in value]
        return [[1 / ratio for ratio in row] for row in per_level(5)(value)]

    anchors = stock.replace(
        sizes=config.get("pred_scales", per_level(5), stock.sizes),
        ratios=config.get("pred_aspect_ratios", ratios, stock.ratios),
        height_is_width=config.get("use_square_anchors", flag, stock.height_is_width),
    )
    return checked_anchors(anchors, per_cell, "pred_scales and pred_aspect_ratios")


def _is_nested(level: Any) -> bool:
    return is_list(level) and len(level) == 1 and is_list(level[0])


def _stock(name: str) -> tuple[ModelSpec, Yolact]:
    spec = zoo_spec(_CONFIGS[name])
    network = spec.network
    assert isinstance(network, Yolact)
    anchors: Anchors = network.anchors
    if name == "yolact_im400":
        spec = with_image_size(spec, 400)
        anchors = anchors.replace(sizes=[[size] for size in (17, 34, 69, 139, 279)])
    elif name == "yolact_resnet50_pascal":
        sizes = [[size] for size in (32, 64, 128, 256, 512)]
        anchors = anchors.replace(sizes=sizes, height_is_width=False)
    return spec, network.replace(anchors=anchors)


def _backbone(tensors: Mapping[str, Tensor]) -> ResNet | Darknet53:
    if "backbone._preconv.0.weight" in tensors:
        return Darknet53()
    backbone = resnet(tensors, "backbone.conv1", STAGES)
    deformable = [
        [
            block
            for block in range(blocks)
            if f"{stage}.{block}.conv2.conv_offset_mask.weight" in tensors
        ]
        for stage, blocks in zip(STAGES, backbone.blocks, strict=True)
    ]
    return backbone.replace(deformable=deformable, modulated=any(deformable))
