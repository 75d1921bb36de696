"""torchvision's files, which hold tensors and nothing else."""

import re
from collections.abc import Mapping

from torch import Tensor

from objdet.checkpoints.origins.recipe import Hints, Recipe, Sources, zoo_spec
from objdet.checkpoints.origins.shapes import count_layers, resnet, shape
from objdet.checkpoints.reading import Checkpoint
from objdet.errors import CheckpointError
from objdet.specs import RCNN, Anchors, MaskHead, ResNet, RetinaNet

_STAGES = [f"backbone.body.layer{stage}" for stage in range(1, 5)]


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    if hints.config:
        raise CheckpointError("it is from torchvision, which has no config files; drop config=")
    tensors = checkpoint.tensors
    trunk = resnet(tensors, "backbone.body.conv1", _STAGES)
    if "backbone.body.bn1.running_var" not in tensors:
        raise CheckpointError("its trunk has GroupNorm or the like, which objdet does not run")
    network: RCNN | RetinaNet
    if any(key.startswith("head.") for key in tensors):
        spec = zoo_spec("retinanet_resnet50_torchvision")
        assert isinstance(spec.network, RetinaNet)
        network = _retinanet(tensors, spec.network, trunk)
    else:
        spec = zoo_spec("mask_rcnn_resnet50_torchvision")
        assert isinstance(spec.network, RCNN)
        network = _rcnn(tensors, spec.network, trunk)
    eps = norm_eps(tensors)
    return Recipe(
        spec.replace(network=network, norm_eps=eps),
        Sources.all(
            "torchvision's defaults: the file does not say",
            architecture=f"the tensors' shapes (BatchNorm epsilon {eps:g})",
        ),
    )


def norm_eps(tensors: Mapping[str, Tensor]) -> float:
    """0 for frozen BatchNorm in a first-version model, as torchvision sets it with COCO weights."""
    is_second_version = "backbone.fpn.inner_blocks.0.1.weight" in tensors
    return 1e-5 if is_second_version or "backbone.body.bn1.num_batches_tracked" in tensors else 0.0


def _rcnn(tensors: Mapping[str, Tensor], stock: RCNN, trunk: ResNet) -> RCNN:
    assert stock.mask_head is not None
    _check_anchors(shape(tensors, "rpn.head.cls_logits.weight")[0], stock.proposals.anchors)
    _check_levels(tensors, 4)
    for key in tensors:
        if re.fullmatch(r".*\.1\.weight", key) and tensors[key].ndim == 1:  # noqa: SIM102
            if key.replace("weight", "running_var") not in tensors:
                raise CheckpointError(f"{key} is GroupNorm or the like, which objdet does not run")
    channels = _widths(tensors, "backbone.fpn.inner_blocks.", 4)[0]
    convs = _widths(tensors, "roi_heads.box_head.", 4)
    linears = _widths(tensors, "roi_heads.box_head.", 2)
    mask_head: MaskHead | None = None
    if any(key.startswith("roi_heads.mask_") for key in tensors):
        mask_head = stock.mask_head.replace(
            convs=_widths(tensors, "roi_heads.mask_head.", 4),
            upsample_channels=shape(tensors, "roi_heads.mask_predictor.conv5_mask.weight")[1],
        )
    return stock.replace(
        trunk=trunk,
        pyramid=stock.pyramid.replace(channels=channels),
        proposals=stock.proposals.replace(convs=_widths(tensors, "rpn.head.conv.", 4)),
        box_head=stock.box_head.replace(convs=convs, linears=linears),
        mask_head=mask_head,
    )


def _retinanet(tensors: Mapping[str, Tensor], stock: RetinaNet, trunk: ResNet) -> RetinaNet:
    _check_anchors(shape(tensors, "head.regression_head.bbox_reg.weight")[0] // 4, stock.anchors)
    _check_levels(tensors, 3)
    channels, inputs = shape(tensors, "backbone.fpn.extra_blocks.p6.weight")[:2]
    pyramid = stock.pyramid.replace(
        channels=channels, extra_from="output" if inputs == channels else "trunk"
    )
    tower = _widths(tensors, "head.classification_head.conv.", 4)
    return stock.replace(trunk=trunk, pyramid=pyramid, tower=tower)


def _check_anchors(count: int, stock: Anchors) -> None:
    if count != len(stock.cell(0)):
        raise CheckpointError(
            f"it was trained with its own anchor_generator ({count} anchors a cell, where "
            f"torchvision's has {len(stock.cell(0))}), whose sizes the file does not record"
        )


def _check_levels(tensors: Mapping[str, Tensor], stock: int) -> None:
    levels = count_layers(tensors, "backbone.fpn.inner_blocks")
    if levels != stock:
        raise CheckpointError(
            f"its FPN reads {levels} stages (returned_layers), where torchvision's reads {stock}"
        )


def _widths(tensors: Mapping[str, Tensor], prefix: str, dimensions: int) -> tuple[int, ...]:
    """The outputs of each convolution (4 dimensions) or linear layer (2) under `prefix`."""
    keys = [key for key in tensors if key.startswith(prefix) and tensors[key].ndim == dimensions]
    return tuple(tensors[key].shape[0] for key in sorted(keys, key=lambda key: (len(key), key)))
