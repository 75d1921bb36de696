"""The backbones of MMDetection's R-CNNs and RetinaNet. Each default is that of upstream's class."""

from collections.abc import Mapping

from torch import Tensor

from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import (
    count,
    factor,
    flag,
    fraction,
    layer_count,
    list_of,
    positive,
    text,
)
from objdet.checkpoints.origins.mmdetection import parts
from objdet.checkpoints.shapes import BASIC_RESNETS, RESNET_BLOCKS
from objdet.specs import Norm, ResNet, Swin

USUAL_EPS = 1e-5


def staged_backbone(model: Section, tensors: Mapping[str, Tensor]) -> tuple[ResNet | Swin, float]:
    """The backbone, and the epsilon of any BatchNorm in it."""
    section = parts.part(model, "backbone", "ResNet", "ResNeXt", "SwinTransformer")
    section.require(in_channels=3)
    section.waive("frozen_stages with_cp")
    if section.get("type", text) == "SwinTransformer":
        return _swin(section), USUAL_EPS
    norm = parts.norm(section) or Norm(kind="batch")
    backbone = _with_deformable_stages(_resnet(section), section, tensors)
    return (
        (backbone, norm.eps) if norm.kind == "batch" else (backbone.replace(norm=norm), USUAL_EPS)
    )


def _resnet(section: Section) -> ResNet:
    section.require(num_stages=4, strides=(1, 2, 2, 2), dilations=(1, 1, 1, 1))
    section.require(deep_stem=False, avg_down=False, conv_cfg=None, plugins=None)
    section.waive("norm_eval zero_init_residual")
    depth = section.one_of("depth", *RESNET_BLOCKS)
    if basic := depth in BASIC_RESNETS:
        section.require(groups=1, dcn=None)
    base = section.get("base_channels", count, 64)
    groups, group_width = section.get("groups", count, 1), section.get("base_width", count, 4)
    is_caffe = section.choose("style", {"pytorch": False, "caffe": True}, "pytorch")
    return ResNet(
        blocks=RESNET_BLOCKS[depth],
        groups=groups,
        group_width=group_width if groups > 1 else base,
        stem_channels=section.get("stem_channels", count, base),
        first_stage_channels=base if basic else 4 * base,
        stride_in_1x1=is_caffe and not basic,
        basic=basic,
    )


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


def _swin(section: Section) -> Swin:
    section.waive("pretrain_img_size convert_weights drop_rate attn_drop_rate drop_path_rate")
    section.require(use_abs_pos_embed=False)
    patch = section.get("patch_size", count, 4)
    section.one_of("strides", (patch, 2, 2, 2), default=(4, 2, 2, 2))
    norm = section.section("norm_cfg", optional=True)
    norm.one_of("type", "LN", "LayerNorm", default="LN")
    norm.waive("requires_grad")
    return Swin().replace(
        channels=section.get("embed_dims", count, 96),
        blocks=section.get("depths", list_of(layer_count, 4), (2, 2, 6, 2)),
        heads=section.get("num_heads", list_of(count, 4), (3, 6, 12, 24)),
        window=section.get("window_size", layer_count, 7),
        patch=patch,
        mlp_ratio=section.get("mlp_ratio", factor, 4.0),
        qkv_bias=section.get("qkv_bias", flag, True),
        scale=section.get("qk_scale", positive, None),
        patch_norm=section.get("patch_norm", flag, True),
        activation=parts.activation(section, "gelu"),
        eps=norm.get("eps", fraction, USUAL_EPS),
    )
