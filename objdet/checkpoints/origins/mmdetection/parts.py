"""The parts that MMDetection's detectors share. Each default is that of upstream's class."""

from collections.abc import Mapping

from torch import Tensor

from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import (
    count,
    flag,
    fraction,
    layer_count,
    list_of,
    number,
    positive,
    square_side,
)
from objdet.checkpoints.recipe import thresholds
from objdet.checkpoints.shapes import RESNET_BLOCKS
from objdet.specs import FPN, Anchors, BoxCoder, ResNet, Thresholds


def part(parent: Section, key: str, *types: str) -> Section:
    """A module's settings, without those that serve training or restate its input's shape."""
    section = parent.section(key)
    section.one_of("type", *types)
    section.waive("init_cfg pretrained train_cfg in_channels loss_bbox loss_mask reg_decoded_bbox")
    return section


def resnet(model: Section, tensors: Mapping[str, Tensor]) -> tuple[ResNet, float]:
    """The backbone, and the epsilon of its BatchNorm."""
    section = part(model, "backbone", "ResNet", "ResNeXt")
    section.require(in_channels=3, num_stages=4, strides=(1, 2, 2, 2), dilations=(1, 1, 1, 1))
    section.require(deep_stem=False, avg_down=False, conv_cfg=None, plugins=None)
    section.waive("frozen_stages norm_eval with_cp zero_init_residual")
    norm = section.section("norm_cfg", optional=True)
    norm.one_of("type", "BN", "BN2d", "BatchNorm2d", "SyncBN", "MMSyncBN", default="BN")
    norm.waive("requires_grad momentum")
    base = section.get("base_channels", count, 64)
    groups, group_width = section.get("groups", count, 1), section.get("base_width", count, 4)
    backbone = ResNet(
        blocks=section.choose("depth", RESNET_BLOCKS),
        groups=groups,
        group_width=group_width if groups > 1 else base,
        stem_channels=section.get("stem_channels", count, base),
        first_stage_channels=4 * base,
        stride_in_1x1=section.choose("style", {"pytorch": False, "caffe": True}, "pytorch"),
    )
    return _with_deformable_stages(backbone, section, tensors), norm.get("eps", fraction, 1e-5)


def _with_deformable_stages(
    backbone: ResNet, section: Section, tensors: Mapping[str, Tensor]
) -> ResNet:
    stages = section.get("stage_with_dcn", list_of(flag, 4), (False,) * 4)
    if "dcn" not in section or not any(stages):
        section.waive("dcn")
        return backbone
    dcn = section.section("dcn")
    dcn.waive("im2col_step")
    # Which blocks fall back depends on upstream's version and backbone, so the tensors decide.
    may_fall_back = dcn.get("fallback_on_stride", flag, False)

    def is_deformable(stage: int, block: int) -> bool:
        conv = f"backbone.layer{stage + 1}.{block}.conv2"
        has_offsets = f"{conv}.conv_offset.weight" in tensors or f"{conv}_offset.weight" in tensors
        return stages[stage] and (has_offsets or not may_fall_back)

    return backbone.replace(
        deformable=[
            [block for block in range(blocks) if is_deformable(stage, block)]
            for stage, blocks in enumerate(backbone.blocks)
        ],
        modulated=dcn.choose("type", {"DCN": False, "DCNv2": True}),
        offset_groups=dcn.get(dcn.spelling("deform_groups", "deformable_groups"), count, 1),
    )


def neck(model: Section) -> FPN:
    fpn = part(model, "neck", "FPN")
    fpn.require(end_level=-1, conv_cfg=None, norm_cfg=None, act_cfg=None)
    fpn.waive("no_norm_on_lateral")
    outputs = {tuple(range(first, 4)): first for first in range(4)}
    first = model.section("backbone").choose("out_indices", outputs, (0, 1, 2, 3))
    first += fpn.one_of("start_level", *range(4 - first), default=0)
    on_inputs = fpn.get("extra_convs_on_inputs", flag, True)
    sources = {
        False: "subsample",
        True: "backbone" if on_inputs else "output",
        "on_input": "backbone",
        "on_lateral": "lateral",
        "on_output": "output",
    }
    upsample = fpn.section("upsample_cfg", optional=True)
    upsample.require(align_corners=False)
    return FPN().replace(
        first_stage=first,
        channels=fpn.get("out_channels", count),
        upsample=upsample.one_of("mode", "nearest", "bilinear", default="nearest"),
        extra_levels=fpn.one_of("num_outs", *range(4 - first, 9 - first)) - (4 - first),
        extra_from=fpn.choose("add_extra_convs", sources, False),
        extra_relu=fpn.get("relu_before_extra_convs", flag, False),
    )


def anchors(head: Section, neck: FPN) -> Anchors:
    generator = part(head, "anchor_generator", "AnchorGenerator")
    generator.require(centers=None)
    generator.waive("use_box_type")
    levels = 4 - neck.first_stage + neck.extra_levels
    strides = generator.get("strides", list_of(square_side, levels))
    bases = generator.get("base_sizes", list_of(positive, levels), strides)
    if "scales" in generator:
        generator.require(octave_base_scale=None, scales_per_octave=None)
        scales = generator.get("scales", list_of(positive))
    else:
        generator.waive("scales")
        octave = generator.get("octave_base_scale", positive)
        steps = generator.get("scales_per_octave", lambda value: layer_count(count(value)))
        scales = tuple(octave * 2 ** (step / steps) for step in range(steps))
    shift = generator.get("center_offset", fraction, 0.0)
    offsets = {round(shift * base / stride, 9) for base, stride in zip(bases, strides, strict=True)}
    if len(offsets) > 1:
        generator.refuse("center_offset", "it needs base_sizes in proportion to strides")
    return Anchors(
        strides=strides,
        sizes=tuple(tuple(base * scale for scale in scales) for base in bases),
        ratios=(generator.get("ratios", list_of(positive)),),
        outer_loop="ratio" if generator.get("scale_major", flag, True) else "size",
        offset=offsets.pop(),
    )


def coder(head: Section, default: BoxCoder, min_side: float | None = None) -> BoxCoder:
    """A head's box coder. `default` has the scale for a head that names none."""
    default = default.replace(cap="both", min_side=min_side)
    if "bbox_coder" not in head:
        return default
    settings = part(head, "bbox_coder", "DeltaXYWHBBoxCoder")
    settings.require(add_ctr_clamp=False)
    settings.waive("ctr_clamp use_box_type")
    return default.replace(
        scale=settings.get("target_stds", list_of(positive, 4), (1, 1, 1, 1)),
        shift=settings.get("target_means", list_of(number, 4), (0, 0, 0, 0)),
        clip=settings.get("clip_border", flag, True),
    )


def require_sigmoid(head: Section) -> None:
    if "loss_cls" in head:
        loss = head.section("loss_cls")
        loss.one_of("use_sigmoid", True, default=False)
        loss.waive_rest()


def nms_threshold(test: Section) -> float:
    nms = test.section("nms")
    nms.require(type="nms", class_agnostic=False, offset=0, score_threshold=0, max_num=-1)
    nms.waive("split_thr")
    return nms.get(nms.spelling("iou_threshold", "iou_thr"), fraction)


def final_thresholds(test: Section) -> Thresholds:
    iou_threshold = nms_threshold(test)
    return thresholds(
        test.get("score_thr", fraction, 0.0), iou_threshold, test.get("max_per_img", count)
    )
