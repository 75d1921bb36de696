"""Detectron2's R-CNN and RetinaNet settings as specs. Defaults are those of its `defaults.py`."""

from typing import Any

from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import (
    count,
    flag,
    fraction,
    layer_count,
    list_of,
    number,
    per_level,
    positive,
    text,
)
from objdet.checkpoints.shapes import BASIC_RESNETS, RESNET_BLOCKS
from objdet.specs import (
    FPN,
    RCNN,
    RPN,
    Anchors,
    BoxCoder,
    BoxHead,
    Cascade,
    CascadeStage,
    MaskHead,
    Norm,
    Pooler,
    ResNet,
    RetinaNet,
)

_BOX_LOSS = "BBOX_REG_LOSS_TYPE BBOX_REG_LOSS_WEIGHT SMOOTH_L1_BETA"
_SAMPLING = "BATCH_SIZE_PER_IMAGE IOU_LABELS IOU_THRESHOLDS POSITIVE_FRACTION"
_BATCH_NORMS = ("FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N")
_NORMS = {
    **dict.fromkeys(_BATCH_NORMS, Norm(kind="batch")),
    "GN": Norm(kind="group"),
    "LN": Norm(kind="layer", eps=1e-6),
}
_CASCADE_WEIGHTS = ((10, 10, 5, 5), (20, 20, 10, 10), (30, 30, 15, 15))


def _norm(part: Section) -> Norm | None:
    return part.choose("NORM", {"": None, **_NORMS}, "")


def _backbone(model: Section) -> ResNet:
    resnets = model.section("RESNETS", optional=True)
    norm = resnets.choose("NORM", _NORMS, "FrozenBN")
    resnets.require(RES5_DILATION=1)
    resnets.waive("OUT_FEATURES")  # The FPN picks among them.
    depth = resnets.one_of("DEPTH", *RESNET_BLOCKS, default=50)
    blocks, basic = RESNET_BLOCKS[depth], depth in BASIC_RESNETS
    if basic:
        resnets.require(DEFORM_ON_PER_STAGE=(False,) * 4, NUM_GROUPS=1)
    deformable = resnets.get("DEFORM_ON_PER_STAGE", list_of(flag, 4), (False,) * 4)
    return ResNet(
        blocks=blocks,
        groups=resnets.get("NUM_GROUPS", count, 1),
        group_width=resnets.get("WIDTH_PER_GROUP", count, 64),
        stem_channels=resnets.get("STEM_OUT_CHANNELS", count, 64),
        first_stage_channels=resnets.get("RES2_OUT_CHANNELS", count, 256),
        stride_in_1x1=resnets.get("STRIDE_IN_1X1", flag, True) and not basic,
        deformable=tuple(
            tuple(range(length)) if on else ()
            for length, on in zip(blocks, deformable, strict=True)
        ),
        modulated=resnets.get("DEFORM_MODULATED", flag, False),
        offset_groups=resnets.get("DEFORM_NUM_GROUPS", count, 1),
        basic=basic,
        norm=None if norm.kind == "batch" else norm,
    )


def _neck(model: Section, builder: str) -> FPN:
    """The FPN without its extra levels."""
    backbone = model.section("BACKBONE", optional=True)
    backbone.one_of("NAME", builder, default="build_resnet_backbone")
    backbone.waive("FREEZE_AT")
    fpn = model.section("FPN", optional=True)
    norm = _norm(fpn)
    stages = {tuple(f"res{n}" for n in range(first + 2, 6)): first for first in range(4)}
    return FPN(
        first_stage=fpn.choose("IN_FEATURES", stages, ()),
        channels=fpn.get("OUT_CHANNELS", count, 256),
        fuse=fpn.choose("FUSE_TYPE", {"sum": "sum", "avg": "mean"}, "sum"),
        extra_levels=0,
        norm=norm,
        extra_norm=norm is None,
    )


def _coarsest_level(
    head: Section, neck: FPN, choices: range, default: tuple[str, ...] = ("res4",)
) -> int:
    """The last of a head's IN_FEATURES, which must be consecutive from the finest level on."""
    first = neck.first_stage + 2
    runs = {tuple(f"p{n}" for n in range(first, last + 1)): last for last in choices}
    return head.choose("IN_FEATURES", runs, default)


def _anchors(model: Section, neck: FPN) -> Anchors:
    generator = model.section("ANCHOR_GENERATOR", optional=True)
    generator.require(NAME="DefaultAnchorGenerator")
    generator.waive("ANGLES")
    strides = tuple(2.0**level for level in range(neck.first_stage + 2, 6 + neck.extra_levels))

    rows = per_level(len(strides))
    return Anchors(
        strides=strides,
        sizes=generator.get("SIZES", rows, ((32.0, 64.0, 128.0, 256.0, 512.0),)),
        ratios=generator.get("ASPECT_RATIOS", rows, ((0.5, 1.0, 2.0),)),
        offset=generator.get("OFFSET", fraction, 0.0),
    )


def _coder(head: Section, default: tuple[float, ...], **options: Any) -> BoxCoder:
    return _weighted(head.get("BBOX_REG_WEIGHTS", list_of(positive, 4), default), **options)


def _weighted(weights: tuple[float, ...], **options: Any) -> BoxCoder:
    return BoxCoder().replace(scale=[1 / weight for weight in weights], **options)


def retinanet(model: Section) -> RetinaNet:
    head = model.section("RETINANET", optional=True)
    head.waive(f"{_SAMPLING} {_BOX_LOSS} SMOOTH_L1_LOSS_BETA")
    head.waive("FOCAL_LOSS_ALPHA FOCAL_LOSS_GAMMA PRIOR_PROB")
    neck = _neck(model, "build_retinanet_resnet_fpn_backbone")
    _coarsest_level(head, neck, range(7, 8), ("p3", "p4", "p5", "p6", "p7"))
    neck = neck.replace(extra_levels=2, extra_from="backbone", extra_relu=True)
    return RetinaNet(
        backbone=_backbone(model),
        neck=neck,
        anchors=_anchors(model, neck),
        tower=(neck.channels,) * head.get("NUM_CONVS", layer_count, 4),
        coder=_coder(head, (1, 1, 1, 1), clip=False),
        top_k=head.get("TOPK_CANDIDATES_TEST", count, 1000),
        class_norm=_norm(head),
        box_norm=_norm(head),
        towers_per_level=head.get("NORM", text, "") in ("BN", "SyncBN"),
    )


def rcnn(model: Section) -> RCNN:
    neck = _neck(model, "build_resnet_fpn_backbone")
    rpn, heads = model.section("RPN", optional=True), model.section("ROI_HEADS", optional=True)
    kind = heads.one_of("NAME", "StandardROIHeads", "CascadeROIHeads", default="Res5ROIHeads")
    heads.waive(f"{_SAMPLING} PROPOSAL_APPEND_GT")
    top = _coarsest_level(rpn, neck, range(5, 7))
    neck = neck.replace(extra_levels=top - 5)
    finest = neck.first_stage + 2
    pooler = Pooler(
        levels=_coarsest_level(heads, neck, range(finest, top + 1)) - finest + 1,
        # The FPN paper pools a box of 224 pixels from level 4.
        finest_size=224 * 2.0 ** (finest - 4),
    )
    has_masks = model.get("MASK_ON", flag, False)
    if not has_masks:
        model.waive("ROI_MASK_HEAD")
    network = RCNN(
        backbone=_backbone(model),
        neck=neck,
        rpn=_rpn(model, rpn, neck),
        box_head=_box_head(model.section("ROI_BOX_HEAD"), pooler),
        mask_head=_mask_head(model.section("ROI_MASK_HEAD"), pooler) if has_masks else None,
    )
    return _as_cascade(model, network) if kind == "CascadeROIHeads" else network


def _as_cascade(model: Section, network: RCNN) -> RCNN:
    """Its box heads differ only in their coders, and it has the one mask head."""
    model.section("ROI_BOX_HEAD").one_of("CLS_AGNOSTIC_BBOX_REG", True, default=False)
    cascade = model.section("ROI_BOX_CASCADE_HEAD", optional=True)
    cascade.waive("IOUS")
    *earlier, last = (
        network.box_head.replace(coder=_weighted(weights))
        for weights in cascade.get(
            "BBOX_REG_WEIGHTS", list_of(list_of(positive, 4)), _CASCADE_WEIGHTS
        )
    )
    stages = tuple(CascadeStage(box_head=head) for head in earlier)
    return network.replace(box_head=last, cascade=Cascade(earlier=stages, mean="scores"))


def _rpn(model: Section, rpn: Section, neck: FPN) -> RPN:
    generator = model.section("PROPOSAL_GENERATOR", optional=True)
    generator.require(NAME="RPN")
    rpn.require(HEAD_NAME="StandardRPNHead")
    rpn.waive(f"{_SAMPLING} {_BOX_LOSS} BOUNDARY_THRESH LOSS_WEIGHT")
    rpn.waive("PRE_NMS_TOPK_TRAIN POST_NMS_TOPK_TRAIN")

    def width(value: Any) -> int:
        return neck.channels if value == -1 else count(value)

    return RPN(
        anchors=_anchors(model, neck),
        convs=rpn.get("CONV_DIMS", list_of(width), (neck.channels,)),
        coder=_coder(rpn, (1, 1, 1, 1), min_side=generator.get("MIN_SIZE", number, 0.0)),
        top_k=rpn.get("PRE_NMS_TOPK_TEST", count, 6000),
        iou_threshold=rpn.get("NMS_THRESH", fraction, 0.7),
        count=rpn.get("POST_NMS_TOPK_TEST", count, 1000),
    )


def _pooler(head: Section, levels: Pooler) -> Pooler:
    return levels.replace(
        size=head.get("POOLER_RESOLUTION", count, 14),
        sampling_ratio=head.get("POOLER_SAMPLING_RATIO", layer_count, 0),
        aligned=head.choose("POOLER_TYPE", {"ROIAlignV2": True, "ROIAlign": False}, "ROIAlignV2"),
    )


def _box_head(head: Section, levels: Pooler) -> BoxHead:
    head.require(NAME="FastRCNNConvFCHead")
    head.waive(f"{_BOX_LOSS} TRAIN_ON_PRED_BOXES")
    head.waive("USE_FED_LOSS FED_LOSS_FREQ_WEIGHT_POWER FED_LOSS_NUM_CLASSES")
    if not (linears := head.get("NUM_FC", layer_count, 0)):
        head.refuse("NUM_FC", "the box head needs a linear layer", 0)
    return BoxHead(
        pooler=_pooler(head, levels),
        convs=(head.get("CONV_DIM", count, 256),) * head.get("NUM_CONV", layer_count, 0),
        linears=(head.get("FC_DIM", count, 1024),) * linears,
        coder=_coder(head, (10, 10, 5, 5)),
        class_agnostic=head.get("CLS_AGNOSTIC_BBOX_REG", flag, False),
        activation="sigmoid" if head.get("USE_SIGMOID_CE", flag, False) else "softmax",
        norm=_norm(head),
    )


def _mask_head(head: Section, levels: Pooler) -> MaskHead:
    head.require(NAME="MaskRCNNConvUpsampleHead")
    width = head.get("CONV_DIM", count, 256)
    return MaskHead(
        pooler=_pooler(head, levels),
        convs=(width,) * head.get("NUM_CONV", layer_count, 0),
        upsample_channels=width,
        class_agnostic=head.get("CLS_AGNOSTIC_MASK", flag, False),
        norm=_norm(head),
    )
