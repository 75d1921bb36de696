"""Where MMDetection keeps each of objdet's layers."""

from collections.abc import Callable, Collection
from typing import Any

from objdet import specs
from objdet.checkpoints.keys import Keys, Rule, resnet_rules

# Where each stage starts in VGG's `features`, in which convolutions and ReLUs alternate.
_VGG_STAGES = (0, 5, 10, 17, 24)
_OLDER_DCN = [(r"\.conv2_offset\.", ".conv2.conv_offset.")]


def keys_of(spec: specs.ModelSpec, _: Collection[str]) -> Keys:
    return _FAMILIES[type(spec.network)](spec.network)


def _backbone_and_fpn(neck: specs.FPN) -> list[Rule]:
    outputs = 4 - neck.first_stage  # The extra levels' convolutions follow these in one list.
    return [
        *resnet_rules("backbone"),
        Rule("body.neck.laterals.#", "neck.lateral_convs.{0}.conv"),
        Rule("body.neck.outputs.#", "neck.fpn_convs.{0}.conv"),
        Rule("body.neck.extras.#", lambda n: f"neck.fpn_convs.{outputs + n}.conv"),
    ]


def _rcnn(network: specs.RCNN) -> Keys:
    several = len(network.rpn.convs) > 1
    rules = [
        *_backbone_and_fpn(network.neck),
        Rule("rpn.head.tower.#", "rpn_head.rpn_conv" + (".{0}.conv" if several else "")),
        Rule("rpn.head.objectness", "rpn_head.rpn_cls"),
        Rule("rpn.head.deltas", "rpn_head.rpn_reg"),
        Rule("roi_heads.box_head.convs.#", "roi_head.bbox_head.shared_convs.{0}.conv"),
        Rule("roi_heads.box_head.linears.#", "roi_head.bbox_head.shared_fcs.{0}"),
        Rule("roi_heads.box_head.classifier", "roi_head.bbox_head.fc_cls"),
        Rule("roi_heads.box_head.deltas", "roi_head.bbox_head.fc_reg"),
        Rule("roi_heads.mask_head.convs.#", "roi_head.mask_head.convs.{0}.conv"),
        Rule("roi_heads.mask_head.upsample", "roi_head.mask_head.upsample"),
        Rule("roi_heads.mask_logits", "roi_head.mask_head.conv_logits"),
    ]
    return Keys(rules, renames=_OLDER_DCN)


def _retinanet(network: specs.RetinaNet) -> Keys:
    rules = [
        *_backbone_and_fpn(network.neck),
        Rule("body.tower.#", "bbox_head.cls_convs.{0}.conv"),
        Rule("body.classifier", "bbox_head.retina_cls"),
        Rule("deltas.convs.#", "bbox_head.reg_convs.{0}.conv"),
        Rule("deltas.output", "bbox_head.retina_reg"),
    ]
    return Keys(rules, renames=_OLDER_DCN)


def _ssd(_: specs.SSD) -> Keys:
    rules = [
        Rule(
            "body.backbone.stages.#.#",
            lambda stage, n: f"backbone.features.{_VGG_STAGES[stage] + 2 * n}",
        ),
        Rule("body.backbone.fc6", "backbone.features.31"),
        Rule("body.backbone.fc7", "backbone.features.33"),
        Rule("body.backbone.norm", "neck.l2_norm"),
        Rule("body.backbone.extras.#.#", "neck.extra_layers.{0}.{1}.conv"),
        Rule("body.classifiers.#", "bbox_head.cls_convs.{0}.0"),
        Rule("body.deltas.#", "bbox_head.reg_convs.{0}.0"),
    ]
    before_2_14 = [
        (r"^backbone\.l2_norm\.", "neck.l2_norm."),
        (r"^(bbox_head\.(?:cls|reg)_convs\.\d)\.(?=weight|bias)", r"\1.0."),
        *(
            (rf"^backbone\.extra\.{n}\.", f"neck.extra_layers.{n // 2}.{n % 2}.conv.")
            for n in range(8)
        ),
    ]
    return Keys(rules, renames=before_2_14)


_FAMILIES: dict[type[specs.Family], Callable[[Any], Keys]] = {
    specs.RCNN: _rcnn,
    specs.RetinaNet: _retinanet,
    specs.SSD: _ssd,
}
