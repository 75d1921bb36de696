"""YOLACT's files. They hold no settings, but their names begin with their config's."""

import re
from collections.abc import Mapping

from torch import Tensor

from objdet.checkpoints.origins.recipe import Hints, Recipe, Sources, zoo_spec
from objdet.checkpoints.origins.shapes import resnet, shape
from objdet.checkpoints.reading import Checkpoint
from objdet.checkpoints.resizing import with_image_size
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
_STAGES = [f"backbone.layers.{stage}" for stage in range(4)]
_HEAD = "prediction_layers.0"


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    tensors = checkpoint.tensors
    per_cell = max(1, shape(tensors, f"{_HEAD}.bbox_layer.weight")[0] // 4)
    name, source = _config_name(checkpoint, hints, per_cell)
    spec, network = _stock(name)
    if per_cell != len(network.anchors.cell(0)):
        raise CheckpointError(
            f"it has {per_cell} anchors a cell, where {name} has {len(network.anchors.cell(0))}; "
            "its pred_scales and pred_aspect_ratios are not in the file"
        )
    trunk = _trunk(tensors)
    network = network.replace(
        trunk=trunk,
        prototypes=shape(tensors, f"{_HEAD}.mask_layer.weight")[0] // per_cell,
        rescore=any(key.startswith("maskiou_net.") for key in tensors),
    )
    # Normalisation goes with the trunk, whatever the config.
    pixels = zoo_spec("yolact_darknet53" if isinstance(trunk, Darknet53) else "yolact_resnet50")
    return Recipe(
        spec.replace(
            network=network, preprocess=pixels.preprocess.replace(size=spec.preprocess.size)
        ),
        Sources.all(source, architecture="the tensors' shapes", preprocessing="the trunk's kind"),
    )


def _config_name(checkpoint: Checkpoint, hints: Hints, per_cell: int) -> tuple[str, str]:
    """The upstream config to follow, and what chose it."""
    if hints.config:
        name = str(hints.config).removesuffix("_config")
        if name not in _CONFIGS:
            raise CheckpointError(
                "YOLACT's config is Python, which objdet does not run; config= takes the name of "
                f"the one that yours is a copy of: {', '.join(_CONFIGS)}"
            )
        return name, f"{name}, named by config="
    name = re.sub(r"_\d+_\d+(_interrupt)?$", "", checkpoint.path.stem)
    if name in _CONFIGS:
        return name, f"{name}, named by the file's name"
    if hints.image_size is None:
        raise CheckpointError(
            "a YOLACT file records neither its input size (max_size) nor its anchors, and its "
            "name is not that of a known config; pass image_size= (550 unless you changed it), or "
            f"config= with the one that yours is a copy of ({', '.join(_CONFIGS)}), or load it "
            'into a zoo model, as in objdet.load("yolact_resnet50", weights=...)'
        )
    name = "yolact_plus_base" if per_cell == 9 else "yolact_base"
    return name, f"{name}'s defaults: the file does not say"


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


def _trunk(tensors: Mapping[str, Tensor]) -> ResNet | Darknet53:
    if "backbone._preconv.0.weight" in tensors:
        return Darknet53()
    trunk = resnet(tensors, "backbone.conv1", _STAGES)
    if "backbone.bn1.running_var" not in tensors:
        raise CheckpointError("its trunk has GroupNorm, which objdet does not run")
    deformable = [
        [
            block
            for block in range(blocks)
            if f"{stage}.{block}.conv2.conv_offset_mask.weight" in tensors
        ]
        for stage, blocks in zip(_STAGES, trunk.blocks, strict=True)
    ]
    return trunk.replace(deformable=deformable, modulated=any(deformable))
