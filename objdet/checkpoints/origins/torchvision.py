"""torchvision's files, which hold tensors and nothing else."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from objdet.checkpoints.origins.recipe import Hints, Recipe, Sources, over_defaults, zoo_spec
from objdet.checkpoints.origins.shapes import checked_anchors, count_layers, resnet, shape
from objdet.checkpoints.reading import Checkpoint
from objdet.checkpoints.resizing import input_side
from objdet.checkpoints.settings import (
    Section,
    count,
    fraction,
    list_of,
    number,
    per_level,
    positive,
    read_json_settings,
    three,
    thresholds,
)
from objdet.errors import CheckpointError
from objdet.specs import RCNN, Anchors, Fit, MaskHead, Preprocess, RetinaNet

_CONFIG_FORM = 'a .json file of the arguments that you gave the model, such as {"min_size": 600}'
_STAGES = [f"backbone.body.layer{stage}" for stage in range(1, 5)]


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    config = read_json_settings(hints.config, _CONFIG_FORM)
    tensors = checkpoint.tensors
    trunk = resnet(tensors, "backbone.body.conv1", _STAGES)
    is_dense = any(key.startswith("head.") for key in tensors)
    spec = zoo_spec(f"{'retinanet' if is_dense else 'mask_rcnn'}_resnet50_torchvision")
    network: RCNN | RetinaNet
    if isinstance(spec.network, RetinaNet):
        network = _retinanet(tensors, config, spec.network.replace(trunk=trunk))
    else:
        assert isinstance(spec.network, RCNN)
        network = _rcnn(tensors, config, spec.network.replace(trunk=trunk))
    prefix, stock = "" if is_dense else "box_", spec.thresholds
    spec = spec.replace(
        network=network,
        preprocess=_preprocess(config, spec.preprocess),
        thresholds=thresholds(
            config.get(f"{prefix}score_thresh", fraction, stock.floor),
            config.get(f"{prefix}nms_thresh", fraction, stock.iou_threshold),
            config.get(f"{prefix}detections_per_img", count, stock.max_detections),
        ),
        norm_eps=config.get("norm_eps", fraction, norm_eps(tensors)),
    )
    config.finish()
    return Recipe(
        spec,
        Sources.all(
            over_defaults(hints.config, "torchvision"),
            architecture=f"the tensors' shapes (BatchNorm epsilon {spec.norm_eps:g})",
        ),
    )


def norm_eps(tensors: Mapping[str, Tensor]) -> float:
    """0 for frozen BatchNorm in a first-version model, as torchvision sets it with COCO weights."""
    is_second_version = "backbone.fpn.inner_blocks.0.1.weight" in tensors
    return 1e-5 if is_second_version or "backbone.body.bn1.num_batches_tracked" in tensors else 0.0


def _preprocess(config: Section, stock: Preprocess) -> Preprocess:
    def shorter(value: Any) -> int:
        # Of several training sizes, inference takes the last.
        return input_side(value[-1] if isinstance(value, list) and value else value)

    mean = config.get("image_mean", three(number), ())
    std = config.get("image_std", three(positive), ())
    return stock.replace(
        size=Fit(
            shorter=config.get("min_size", shorter, 800),
            longer=config.get("max_size", count, 1333),
            rounding="floor",
        ),
        mean=[255 * value for value in mean] or stock.mean,
        std=[255 * value for value in std] or stock.std,
    )


def _rcnn(tensors: Mapping[str, Tensor], config: Section, stock: RCNN) -> RCNN:
    assert stock.mask_head is not None
    _check_levels(tensors, 4)
    for key in tensors:
        is_norm = key.endswith(".1.weight") and tensors[key].ndim == 1
        if is_norm and key.replace("weight", "running_var") not in tensors:
            raise CheckpointError(f"{key} is GroupNorm or the like, which objdet does not run")
    channels = (*_widths(tensors, "backbone.fpn.inner_blocks.", 4), stock.pyramid.channels)[0]
    convs = _widths(tensors, "roi_heads.box_head.", 4)
    # A head with no such layers keeps the stock ones, so that the missing tensor is named.
    linears = _widths(tensors, "roi_heads.box_head.", 2) or stock.box_head.linears
    tower = _widths(tensors, "rpn.head.conv.", 4) or stock.proposals.convs
    mask_head: MaskHead | None = None
    if any(key.startswith("roi_heads.mask_") for key in tensors):
        mask_head = stock.mask_head.replace(
            convs=_widths(tensors, "roi_heads.mask_head.", 4),
            upsample_channels=shape(tensors, "roi_heads.mask_predictor.conv5_mask.weight")[1],
        )
    per_cell = shape(tensors, "rpn.head.cls_logits.weight")[0]
    proposals = stock.proposals.replace(
        anchors=_anchors(config, stock.proposals.anchors, per_cell),
        convs=tower,
        candidates=config.get("rpn_pre_nms_top_n_test", count, 1000),
        iou_threshold=config.get("rpn_nms_thresh", fraction, 0.7),
        count=config.get("rpn_post_nms_top_n_test", count, 1000),
    )
    weights = config.get("bbox_reg_weights", list_of(positive, 4), (10, 10, 5, 5))
    coder = stock.box_head.coder.replace(scale=[1 / weight for weight in weights])
    return stock.replace(
        pyramid=stock.pyramid.replace(channels=channels),
        proposals=proposals,
        box_head=stock.box_head.replace(convs=convs, linears=linears, coder=coder),
        mask_head=mask_head,
    )


def _retinanet(tensors: Mapping[str, Tensor], config: Section, stock: RetinaNet) -> RetinaNet:
    _check_levels(tensors, 3)
    channels, inputs = shape(tensors, "backbone.fpn.extra_blocks.p6.weight")[:2]
    pyramid = stock.pyramid.replace(
        channels=channels, extra_from="output" if inputs == channels else "trunk"
    )
    per_cell = shape(tensors, "head.regression_head.bbox_reg.weight")[0] // 4
    return stock.replace(
        pyramid=pyramid,
        anchors=_anchors(config, stock.anchors, per_cell),
        tower=_widths(tensors, "head.classification_head.conv.", 4),
        candidates=config.get("topk_candidates", count, 1000),
    )


def _anchors(config: Section, stock: Anchors, per_cell: int) -> Anchors:
    generator = config.section("anchor_generator", optional=True)
    anchors = stock.replace(
        sizes=generator.get("sizes", per_level(5), stock.sizes),
        ratios=generator.get("aspect_ratios", per_level(5), stock.ratios),
    )
    return checked_anchors(anchors, per_cell, "anchor_generator's sizes and aspect_ratios")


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
