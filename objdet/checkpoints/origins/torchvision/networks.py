"""torchvision's R-CNN and RetinaNet, from their tensors' shapes and constructors' arguments."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import (
    count,
    fraction,
    layer_count,
    list_of,
    number,
    per_level,
    positive,
    square_side,
    text,
)
from objdet.checkpoints.shapes import checked_anchors, count_layers, shape
from objdet.errors import CheckpointError
from objdet.specs import FPN, RCNN, Anchors, MaskHead, Norm, Pooler, RetinaNet

_LEVEL_NAMES = ("0", "1", "2", "3", "pool")
_V2_GROUPS = 32  # In the heads of retinanet_resnet50_fpn_v2.
_WAIVED_FOR_RETINANET = "head proposal_matcher fg_iou_thresh bg_iou_thresh"
_WAIVED_FOR_RCNN = (
    "rpn_head box_head box_predictor mask_head mask_predictor rpn_pre_nms_top_n_train "
    "rpn_post_nms_top_n_train rpn_fg_iou_thresh rpn_bg_iou_thresh rpn_batch_size_per_image "
    "rpn_positive_fraction box_fg_iou_thresh box_bg_iou_thresh box_batch_size_per_image "
    "box_positive_fraction"
)


def rcnn(tensors: Mapping[str, Tensor], config: Section, stock: RCNN) -> RCNN:
    assert stock.mask_head is not None
    _check_levels(tensors, 4)
    config.waive(_WAIVED_FOR_RCNN)
    config.require(rpn_score_thresh=0)
    convs = _widths(tensors, "roi_heads.box_head.", 4)
    # A head with no such layers keeps the stock ones, so that the missing tensor is named.
    linears = _widths(tensors, "roi_heads.box_head.", 2) or stock.box_head.linears
    tower = _widths(tensors, "rpn.head.conv.", 4) or stock.rpn.convs
    mask_head: MaskHead | None = None
    if any(key.startswith("roi_heads.mask_") for key in tensors):
        mask_head = stock.mask_head.replace(
            pooler=_pooler(config, "mask_roi_pool", stock.mask_head.pooler),
            convs=_widths(tensors, "roi_heads.mask_head.", 4),
            upsample_channels=shape(tensors, "roi_heads.mask_predictor.conv5_mask.weight")[1],
            norm=group_norm(tensors, "roi_heads.mask_head.0.1", config),
        )
    per_cell = shape(tensors, "rpn.head.cls_logits.weight")[0]
    generator = config.spelling("rpn_anchor_generator", "anchor_generator")
    rpn = stock.rpn.replace(
        anchors=_anchors(config, generator, stock.rpn.anchors, per_cell),
        convs=tower,
        top_k=config.get("rpn_pre_nms_top_n_test", count, 1000),
        iou_threshold=config.get("rpn_nms_thresh", fraction, 0.7),
        count=config.get("rpn_post_nms_top_n_test", count, 1000),
    )
    weights = config.get("bbox_reg_weights", list_of(positive, 4), (10, 10, 5, 5))
    coder = stock.box_head.coder.replace(scale=[1 / weight for weight in weights])
    pooler = _pooler(config, "box_roi_pool", stock.box_head.pooler)
    norm = group_norm(tensors, "roi_heads.box_head.0.1", config)
    return stock.replace(
        neck=_neck(tensors, config, stock.neck),
        rpn=rpn,
        box_head=stock.box_head.replace(
            convs=convs, linears=linears, coder=coder, pooler=pooler, norm=norm
        ),
        mask_head=mask_head,
    )


def retinanet(tensors: Mapping[str, Tensor], config: Section, stock: RetinaNet) -> RetinaNet:
    config.waive(_WAIVED_FOR_RETINANET)
    anchors = stock.anchors
    if (p6 := "backbone.fpn.extra_blocks.p6.weight") in tensors:
        _check_levels(tensors, 3)
        channels, inputs = shape(tensors, p6)[:2]
        neck = stock.neck.replace(extra_from="output" if inputs == channels else "backbone")
    else:  # It stands on `resnet_fpn_backbone` as that comes, with an R-CNN's five levels.
        _check_levels(tensors, 4)
        neck, anchors = FPN(), anchors.replace(strides=[stride / 2 for stride in anchors.strides])
    per_cell = shape(tensors, "head.regression_head.bbox_reg.weight")[0] // 4
    return stock.replace(
        neck=_neck(tensors, config, neck),
        anchors=_anchors(config, "anchor_generator", anchors, per_cell),
        tower=_widths(tensors, "head.classification_head.conv.", 4),
        top_k=config.get("topk_candidates", count, 1000),
        class_norm=group_norm(tensors, "head.classification_head.conv.0.1", config, _V2_GROUPS),
        box_norm=group_norm(tensors, "head.regression_head.conv.0.1", config, _V2_GROUPS),
    )


def group_norm(
    tensors: Mapping[str, Tensor], prefix: str, config: Section, groups: int | None = None
) -> Norm | None:
    """The norm at `prefix`, if there is one that keeps no statistics. `groups` is a default."""
    if f"{prefix}.weight" not in tensors or f"{prefix}.running_var" in tensors:
        return None
    if (groups := config.get("norm_groups", count, groups)) is None:
        raise CheckpointError(
            f"{prefix} is GroupNorm or the like, whose groups the file does not record; if it is "
            'GroupNorm, add them to config=, as in {"norm_groups": 32}'
        )
    return Norm(kind="group", groups=groups)


def _neck(tensors: Mapping[str, Tensor], config: Section, stock: FPN) -> FPN:
    laterals = _widths(tensors, "backbone.fpn.inner_blocks.", 4)
    norm = group_norm(tensors, "backbone.fpn.inner_blocks.0.1", config)
    channels = laterals[0] if laterals else stock.channels
    return stock.replace(channels=channels, norm=norm, extra_norm=norm is None)


def _pooler(config: Section, argument: str, stock: Pooler) -> Pooler:
    def levels(value: Any) -> int:
        # torchvision passes over a name that the FPN lacks.
        names = set(list_of(text)(value)) & set(_LEVEL_NAMES)
        if not names or names != set(_LEVEL_NAMES[: len(names)]):
            raise ValueError('it must be consecutive levels, from "0" on')
        return len(names)

    pool = config.section(argument, optional=True)
    scale = pool.get("canonical_scale", positive, 224.0)
    return stock.replace(
        size=pool.get("output_size", square_side, stock.size),
        sampling_ratio=pool.get("sampling_ratio", lambda n: layer_count(max(number(n), 0)), 2),
        levels=pool.get("featmap_names", levels, stock.levels),
        finest_size=scale * 2.0 ** (2 - pool.get("canonical_level", layer_count, 4)),
    )


def _anchors(config: Section, argument: str, stock: Anchors, per_cell: int) -> Anchors:
    generator = config.section(argument, optional=True)
    anchors = stock.replace(
        sizes=generator.get("sizes", per_level(5), stock.sizes),
        ratios=generator.get("aspect_ratios", per_level(5), stock.ratios),
    )
    return checked_anchors(anchors, per_cell, f"{argument}'s sizes and aspect_ratios")


def _check_levels(tensors: Mapping[str, Tensor], stock: int) -> None:
    levels = count_layers(tensors, "backbone.fpn.inner_blocks")
    if levels != stock:
        raise CheckpointError(
            f"its FPN reads {levels} stages (returned_layers), where torchvision's reads {stock}"
        )


def _widths(tensors: Mapping[str, Tensor], prefix: str, dimensions: int) -> tuple[int, ...]:
    """The outputs of each convolution (4 dimensions) or linear layer (2) under `prefix`."""
    keys = [key for key in tensors if key.startswith(prefix) and tensors[key].ndim == dimensions]
    keys.sort(key=lambda key: (len(key), key))  # Layer 10 comes after layer 9.
    return tuple(tensors[key].shape[0] for key in keys)
