"""MMDetection's R-CNN, RetinaNet and SSD settings as specs."""

import math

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
    text,
)
from objdet.checkpoints.origins.mmdetection import parts
from objdet.checkpoints.origins.mmdetection.parts import checked_part, part
from objdet.specs import (
    FPN,
    RCNN,
    RPN,
    SSD,
    Anchors,
    BoxCoder,
    BoxHead,
    Cascade,
    CascadeStage,
    MaskHead,
    Pooler,
    ResNet,
    RetinaNet,
    Swin,
)

# The box head's default `target_stds`.
_BOX_HEAD_CODER = BoxCoder(scale=(0.1, 0.1, 0.2, 0.2))
# The numbers of convolutions and of linear layers that a box head's class fixes.
_BOX_HEADS = {
    "Shared2FCBBoxHead": (0, 2),
    "Shared4Conv1FCBBoxHead": (4, 1),
    "ConvFCBBoxHead": (0, 0),
}
# Those after the first differ from it only in training.
_ROI_HEADS = ("StandardRoIHead", "PISARoIHead", "DynamicRoIHead")
_RETINA_HEADS = ("RetinaHead", "PISARetinaHead", "FreeAnchorRetinaHead")
_SSD_HEADS = ("SSDHead", "PISASSDHead")
_SSD_CHANNELS = (512, 1024, 512, 256, 256, 256)


def rcnn(model: Section, test: Section, backbone: ResNet | Swin) -> RCNN:
    neck = parts.neck(model)
    heads = part(model, "roi_head", *_ROI_HEADS, "CascadeRoIHead")
    heads.require(shared_head=None)
    heads.waive("test_cfg mask_head mask_roi_extractor")  # The detector's test_cfg replaces this.
    test.section("rcnn").waive("mask_thr_binary")
    strides = [backbone.finest_stride << n for n in range(neck.first_stage, 4 + neck.extra_levels)]

    poolers = [_pooler(one, strides) for one in by_stage(heads, "bbox_roi_extractor")]
    box_heads = list(map(_box_head, by_stage(heads, "bbox_head"), poolers))
    mask_heads: list[MaskHead | None] = [None] * len(poolers)
    if "mask_head" in heads:
        if "mask_roi_extractor" in heads:
            poolers = [_pooler(one, strides) for one in by_stage(heads, "mask_roi_extractor")]
        pairs = zip(by_stage(heads, "mask_head"), poolers, strict=True)
        mask_heads = [_mask_head(*pair, test.section("rcnn")) for pair in pairs]
    *earlier, last = (
        CascadeStage(box_head=box_head, mask_head=mask_head)
        for box_head, mask_head in zip(box_heads, mask_heads, strict=True)
    )
    return RCNN(
        backbone=backbone,
        neck=neck,
        rpn=_rpn(part(model, "rpn_head", "RPNHead"), test.section("rpn"), neck),
        box_head=last.box_head,
        mask_head=last.mask_head,
        cascade=Cascade(earlier=tuple(earlier), mean="logits") if _is_cascade(heads) else None,
    )


def by_stage(heads: Section, key: str) -> list[Section]:
    """A part of the RoI heads, for each stage of a cascade or for the only one."""
    if not _is_cascade(heads):
        return [heads.section(key)]
    heads.waive("stage_loss_weights")
    return heads.sections(key, heads.get("num_stages", lambda value: layer_count(count(value))))


def _is_cascade(heads: Section) -> bool:
    return heads.get("type", text) == "CascadeRoIHead"


def _rpn(head: Section, test: Section, neck: FPN) -> RPN:
    parts.require_sigmoid(head)
    head.require(num_classes=1)
    head.waive("test_cfg")
    test.require(nms_across_levels=False)
    test.waive("nms_thr nms_post max_num")  # Early 2.x spellings, read below where they decide.
    min_side = test.get("min_bbox_size", number, -1.0)
    return RPN(
        anchors=parts.anchors(head, neck),
        convs=(head.get("feat_channels", count, 256),)
        * max(1, head.get("num_convs", layer_count, 1)),
        coder=parts.coder(head, BoxCoder(), min_side if min_side >= 0 else None),
        top_k=test.get("nms_pre", count),
        iou_threshold=parts.nms_threshold(test) if "nms" in test else test.get("nms_thr", fraction),
        count=test.get(test.spelling("max_per_img", "max_num", "nms_post"), count),
    )


def _pooler(extractor: Section, strides: list[int]) -> Pooler:
    checked_part(extractor, "SingleRoIExtractor").waive("out_channels")
    runs = {tuple(strides[:levels]): levels for levels in range(1, len(strides) + 1)}
    layer = part(extractor, "roi_layer", "RoIAlign")
    layer.require(pool_mode="avg")
    layer.waive("use_torchvision")
    return Pooler(
        size=layer.get(layer.spelling("output_size", "out_size"), square_side),
        sampling_ratio=layer.get(layer.spelling("sampling_ratio", "sample_num"), layer_count, 0),
        aligned=layer.get("aligned", flag, True),
        levels=extractor.choose("featmap_strides", runs),
        finest_size=extractor.get("finest_scale", positive, 56.0),
    )


def _box_head(head: Section, pooler: Pooler) -> BoxHead:
    checked_part(head, *_BOX_HEADS)
    head.require(with_avg_pool=False, with_cls=True, with_reg=True, conv_cfg=None)
    head.require(num_cls_convs=0, num_cls_fcs=0, num_reg_convs=0, num_reg_fcs=0)
    head.waive("roi_feat_size predict_box_type num_classes")
    for key in ("cls_predictor_cfg", "reg_predictor_cfg"):
        head.section(key, optional=True).require(type="Linear")
    # Upstream takes a softmax after these, even if they trained through a sigmoid.
    loss = head.section("loss_cls", optional=True)
    loss.one_of("type", "CrossEntropyLoss", "FocalLoss", default="CrossEntropyLoss")
    loss.waive_rest()
    convs, linears = head.choose("type", _BOX_HEADS)
    convs = head.get("num_shared_convs", layer_count, convs)
    if not (linears := head.get("num_shared_fcs", layer_count, linears)):
        head.refuse("num_shared_fcs", "the box head needs a linear layer", 0)
    return BoxHead(
        pooler=pooler,
        convs=(head.get("conv_out_channels", count, 256),) * convs,
        linears=(head.get("fc_out_channels", count, 1024),) * linears,
        coder=parts.coder(head, _BOX_HEAD_CODER),
        class_agnostic=head.get("reg_class_agnostic", flag, False),
        norm=parts.norm(head),
    )


def _mask_head(head: Section, pooler: Pooler, test: Section) -> MaskHead:
    checked_part(head, "FCNMaskHead").require(conv_kernel_size=3, conv_cfg=None)
    head.waive("roi_feat_size num_classes")
    head.section("upsample_cfg", optional=True).require(type="deconv", scale_factor=2)
    head.section("predictor_cfg", optional=True).require(type="Conv")
    width = head.get("conv_out_channels", count, 256)
    return MaskHead(
        pooler=pooler,
        convs=(width,) * head.get("num_convs", layer_count, 4),
        upsample_channels=width,
        class_agnostic=head.get("class_agnostic", flag, False),
        threshold=test.get("mask_thr_binary", lambda value: fraction(positive(value))),
        norm=parts.norm(head),
    )


def retinanet(model: Section, test: Section, backbone: ResNet | Swin) -> RetinaNet:
    neck = parts.neck(model)
    head = _dense_head(model, _RETINA_HEADS)
    if head.get("type", text) == "FreeAnchorRetinaHead":
        head.waive("pre_anchor_topk bbox_thr gamma alpha")
    parts.require_sigmoid(head)
    return RetinaNet(
        backbone=backbone,
        neck=neck,
        anchors=parts.anchors(head, neck),
        tower=(head.get("feat_channels", count, 256),) * head.get("stacked_convs", layer_count, 4),
        coder=parts.coder(head, BoxCoder(), parts.dense_min_side(test)),
        top_k=test.get("nms_pre", count),
        class_norm=parts.norm(head),
        box_norm=parts.norm(head),
    )


def ssd(model: Section, test: Section) -> SSD:
    backbone = part(model, "backbone", "SSDVGG")
    backbone.require(depth=16, with_last_pool=False, ceil_mode=True, input_size=300)
    backbone.require(out_indices=(3, 4), out_feature_indices=(22, 34))
    backbone.waive("l2_norm_scale")
    model.waive("neck")  # Before 2.14, its layers were the backbone's.
    if "neck" in model:
        neck = part(model, "neck", "SSDNeck")
        neck.require(out_channels=_SSD_CHANNELS, last_kernel_size=3, use_depthwise=False)
        neck.require(level_strides=(2, 2, 1, 1), level_paddings=(1, 1, 0, 0))
        neck.require(conv_cfg=None, norm_cfg=None)
        neck.section("act_cfg", optional=True).require(type="ReLU")
        neck.waive("l2_norm_scale")
    head = _dense_head(model, _SSD_HEADS)
    head.require(stacked_convs=0, use_depthwise=False, norm_cfg=None)
    head.waive("feat_channels act_cfg")  # They serve only the layers just ruled out.
    return SSD(
        anchors=_ssd_anchors(part(head, "anchor_generator", "SSDAnchorGenerator")),
        coder=parts.coder(head, BoxCoder(), parts.dense_min_side(test)),
        top_k=test.get("nms_pre", count, 1000),
    )


def _dense_head(model: Section, kinds: tuple[str, ...]) -> Section:
    head = part(model, "bbox_head", *kinds)
    head.require(conv_cfg=None)
    head.waive("test_cfg")
    return head


def _ssd_anchors(generator: Section) -> Anchors:
    generator.one_of("scale_major", False, default=True)
    generator.require(input_size=300)
    generator.waive("use_box_type basesize_ratio_range min_sizes max_sizes")
    if "min_sizes" in generator:
        smallest = generator.get("min_sizes", list_of(positive, 6))
        largest = generator.get("max_sizes", list_of(positive, 6))
    else:
        low, high = generator.get("basesize_ratio_range", list_of(fraction, 2), (0.15, 0.9))
        # Sides are percentages of the 300-pixel input. The first level has half the second's.
        start = int(low * 100)
        step = (int(high * 100) - start) // 4
        if start not in (15, 20) or step <= 0:
            generator.refuse("basesize_ratio_range", "it must rise from 0.15 or 0.2")
        percents = [start // 2, *range(start, start + 6 * step, step)]
        sides = tuple(3.0 * percent for percent in percents)
        smallest, largest = sides[:-1], sides[1:]
    shapes = []
    all_ratios = generator.get("ratios", list_of(list_of(positive), 6))
    for small, large, ratios in zip(smallest, largest, all_ratios, strict=True):
        between = math.sqrt(small * large)
        cell = [(small, small), (between, between)]
        for root in map(math.sqrt, ratios):
            cell += [(small * root, small / root), (small / root, small * root)]
        shapes.append(tuple(cell))
    strides = generator.get("strides", list_of(square_side, 6))
    return Anchors(strides=strides, shapes=tuple(shapes), offset=0.5)
