"""MMDetection's RTMDet settings as a spec. Each default is that of upstream's class."""

from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import (
    count,
    factor,
    flag,
    fraction,
    layer_count,
    list_of,
    square_side,
    text,
)
from objdet.checkpoints.origins.mmdetection import parts
from objdet.checkpoints.origins.mmdetection.parts import part
from objdet.specs import PAFPN, CspNext, DynamicMasks, Norm, RTMDet, RTMDetHead, Unit

HEADS = ("RTMDetSepBNHead", "RTMDetInsSepBNHead")
# Each stage's channels and blocks, at factors of 1.
_STAGES = {
    "P5": ((128, 256, 512, 1024), (3, 6, 6, 3)),
    "P6": ((128, 256, 512, 768, 1024), (3, 6, 6, 3, 3)),
}


def rtmdet(model: Section, test: Section) -> RTMDet:
    model.waive("use_syncbn")
    test.waive("mask_thr_binary")
    backbone = _backbone(part(model, "backbone", "CSPNeXt"))
    neck = _neck(model, len(backbone.blocks))
    head = part(model, "bbox_head", *HEADS)
    has_masks = head.get("type", text) == "RTMDetInsSepBNHead"
    network = RTMDet(
        backbone=backbone,
        neck=neck,
        head=_head(head, len(backbone.blocks) - neck.first_stage, has_masks),
        top_k=test.get("nms_pre", count),
        masks=_masks(head, test) if has_masks else None,
    )
    coder = part(head, "bbox_coder", "DistancePointBBoxCoder")
    coder.waive("use_box_type")
    clip, min_side = coder.get("clip_border", flag, True), parts.dense_min_side(test)
    return network.replace(coder=network.coder.replace(clip=clip, min_side=min_side))


def _unit(module: Section, eps: float = 1e-3) -> Unit:
    """`eps` holds only where there is no `norm_cfg` at all."""
    module.require(conv_cfg=None)
    if module.is_none("norm_cfg"):
        module.refuse("norm_cfg", "RTMDet's convolutions need a norm")
    return Unit(
        norm=parts.norm(module) or Norm(kind="batch", eps=eps),
        activation=parts.activation(module, "silu"),
        separable=module.get("use_depthwise", flag, False),
    )


def _backbone(section: Section) -> CspNext:
    section.require(arch_ovewrite=None)  # Upstream's spelling.
    section.waive("frozen_stages norm_eval")
    channels, blocks = section.choose("arch", _STAGES, "P5")
    widen, deepen = (section.get(f"{name}_factor", factor, 1.0) for name in ("widen", "deepen"))
    pools = section.spelling("spp_kernel_sizes", "spp_kernal_sizes")
    kernels = section.get(pools, list_of(count), (5, 9, 13))
    if not all(kernel % 2 for kernel in kernels):
        section.refuse(pools, "they must be odd")
    return CspNext(
        stem_channels=int(64 * widen),
        channels=tuple(int(width * widen) for width in channels),
        blocks=tuple(max(round(number * deepen), 1) for number in blocks),
        expand_ratio=section.get("expand_ratio", factor, 0.5),
        attention=section.get("channel_attention", flag, True),
        pool_kernels=kernels,
        unit=_unit(section),
    )


def _neck(model: Section, stages: int) -> PAFPN:
    # Upstream counts the stem as output 0.
    runs = {tuple(range(first + 1, stages + 1)): first for first in range(stages - 1)}
    section = part(model, "neck", "CSPNeXtPAFPN")
    return PAFPN().replace(
        first_stage=model.section("backbone").choose("out_indices", runs, (2, 3, 4)),
        channels=section.get("out_channels", count),
        blocks=section.get("num_csp_blocks", layer_count, 3),
        expand_ratio=section.get("expand_ratio", factor, 0.5),
        upsample=parts.upsample_mode(section),
        unit=_unit(section),
    )


def _head(head: Section, levels: int, has_masks: bool) -> RTMDetHead:
    parts.require_sigmoid(head)
    head.waive("test_cfg loss_centerness")
    points = part(head, "anchor_generator", "MlvlPointGenerator")
    if has_masks:
        head.require(use_depthwise=False)
        distances, unit = "relu", _unit(head, eps=1e-5)
    else:
        distances, unit = "exp" if head.get("exp_on_reg", flag, False) else "plain", _unit(head)
    shares_convs = head.get("share_conv", flag, True)
    if shares_convs and unit.separable:
        head.refuse("use_depthwise", "it needs share_conv=False")
    return RTMDetHead().replace(
        strides=points.get("strides", list_of(square_side, levels)),
        offset=points.get("offset", fraction, 0.5),
        channels=head.get("feat_channels", count, 256),
        depth=head.get("stacked_convs", layer_count, 4),
        output_kernel=head.one_of("pred_kernel_size", 1, 3, default=1),
        distances=distances,
        objectness=head.get("with_objectness", flag, not has_masks),
        shares_convs=shares_convs,
        unit=unit,
    )


def _masks(head: Section, test: Section) -> DynamicMasks:
    head.waive("mask_loss_stride")
    if (layers := head.get("num_dyconvs", layer_count, 3)) < 2:
        head.refuse("num_dyconvs", "it must be 2 or more")
    if (threshold := test.get("mask_thr_binary", fraction)) in (0, 1):
        test.refuse("mask_thr_binary", "it must lie between 0 and 1")
    return DynamicMasks(
        prototypes=head.get("num_prototypes", count, 8),
        hidden=(head.get("dyconv_channels", count, 8),) * (layers - 1),
        threshold=threshold,
    )
