"""Where each origin keeps each of objdet's layers.

A rule is a pattern on objdet's layer name, the original's prefix, and the prefix of the BatchNorm
that follows it. In a prefix, `{0}` is the pattern's first number, and `{0:x2+1}` twice that plus 1.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from objdet import specs


class Rule(NamedTuple):
    """A layer has a bias of its own if it has no `norm`, or if `biased` says so."""

    pattern: str
    prefix: str
    norm: str | None = None
    biased: bool = False


@dataclass(frozen=True)
class Keys:
    """One origin's spelling.

    `ignored` matches tensors that inference never reads, and `renames` brings older spellings up to
    date. `background_first` matches the layers whose class outputs start with a background row.
    With `optional_statistics`, a BatchNorm may lack both its mean and its variance.
    """

    rules: list[Rule]
    ignored: str | None = None
    renames: Collection[tuple[str, str]] = ()
    background_first: str | None = None
    optional_statistics: bool = False

    def locate(self, layer: str) -> Rule | None:
        """The rule for a layer, with its numbers filled in."""
        for rule in self.rules:
            if match := re.fullmatch(rule.pattern.replace("#", r"(\d+)"), layer):
                numbers = [_Number(group) for group in match.groups()]
                norm = rule.norm and rule.norm.format(*numbers)
                return rule._replace(prefix=rule.prefix.format(*numbers), norm=norm)
        return None


class _Number(int):
    def __format__(self, arithmetic: str) -> str:
        match = re.fullmatch(r"(?:x(-?\d+))?([+-]\d+)?", arithmetic)
        assert match is not None
        return str(self * int(match[1] or 1) + int(match[2] or 0))


def _resnet(root: str, stage: str = "layer{0:+1}", offsets: str = "conv_offset") -> list[Rule]:
    """torchvision's spelling, which most origins share."""
    block = f"{root}.{stage}.{{1}}"
    return [
        Rule("body.backbone.stem", f"{root}.conv1", f"{root}.bn1"),
        Rule("body.backbone.stages.#.#.conv#", block + ".conv{2}", block + ".bn{2}"),
        Rule("body.backbone.stages.#.#.conv2.offsets", f"{block}.conv2.{offsets}"),
        Rule("body.backbone.stages.#.#.shortcut", f"{block}.downsample.0", f"{block}.downsample.1"),
    ]


def _unit(pattern: str, prefix: str, biased: bool = False) -> Rule:
    """A convolution and its norm, as items 0 and 1 of a sequence."""
    return Rule(pattern, f"{prefix}.0", f"{prefix}.1", biased)


def _yolact(spec: specs.ModelSpec, _: Collection[str]) -> Keys:
    assert isinstance(spec.network, specs.Yolact)
    if isinstance(backbone := spec.network.backbone, specs.ResNet):
        rules = [
            Rule(f"body.backbone.stages.{stage}.{index}.conv2", f"{at}.conv2", f"{at}.bn2", True)
            for stage, indices in enumerate(backbone.deformable)
            for index in indices
            for at in [f"backbone.layers.{stage}.{index}"]
        ] + _resnet("backbone", "layers.{0}", "conv_offset_mask")
    else:
        rules = [
            _unit("body.backbone.stem", "backbone._preconv"),
            _unit("body.backbone.stages.#.0", "backbone.layers.{0}.0"),
            _unit("body.backbone.stages.#.#.conv#", "backbone.layers.{0}.{1}.conv{2}"),
        ]
    rules += [
        Rule("body.neck.laterals.#", "fpn.lat_layers.{0:x-1+2}"),
        Rule("body.neck.outputs.#", "fpn.pred_layers.{0:x-1+2}"),
        Rule("body.neck.extras.#", "fpn.downsample_layers.{0}"),
        Rule("body.shared", "prediction_layers.0.upfeature.0"),
        Rule("body.classifier", "prediction_layers.0.conf_layer"),
        Rule("deltas.output", "prediction_layers.0.bbox_layer"),
        Rule("coefficients.output", "prediction_layers.0.mask_layer"),
        Rule("protonet.convs.#", "proto_net.{0:x2}"),
        Rule("protonet.fine", "proto_net.8"),
        Rule("protonet.output", "proto_net.10"),
        Rule("rescorer.convs.#", "maskiou_net.maskiou_net.{0:x2}"),
        Rule("rescorer.output", "maskiou_net.maskiou_net.10"),
    ]
    ignored = r"semantic_seg_conv\.|fpn\.downsample_layers\.[2-9]|backbone\.layer\d"
    return Keys(rules, ignored, background_first="body.classifier")


def _rtodlab(_: specs.ModelSpec, __: Collection[str]) -> Keys:
    return Keys(
        [
            _unit("body.backbone.stages.#.#", "backbone.conv_{0:+1}.{1}.convs", biased=True),
            _unit("body.squeeze", "neck.cv1.convs"),
            _unit("body.merge", "neck.cv2.convs"),
            _unit("body.class_tower.#", "head.cls_feats.{0}.convs"),
            _unit("body.box_tower.#", "head.reg_feats.{0}.convs"),
            Rule("body.classifier", "cls_pred"),
            Rule("body.objectness", "obj_pred"),
            Rule("body.deltas", "reg_pred"),
        ]
    )


def _detectron2(spec: specs.ModelSpec, _: Collection[str]) -> Keys:
    network = spec.network
    assert isinstance(network, specs.RCNN | specs.RetinaNet)
    block, level = "backbone.bottom_up.res{0:+2}.{1}", f"{{0:+{network.neck.first_stage + 2}}}"
    backbone = {
        "body.backbone.stem": "backbone.bottom_up.stem.conv1",
        "body.backbone.stages.#.#.conv#": block + ".conv{2}",
        "body.backbone.stages.#.#.shortcut": block + ".shortcut",
    }
    rules = [Rule(pattern, prefix, f"{prefix}.norm") for pattern, prefix in backbone.items()] + [
        Rule("body.backbone.stages.#.#.conv2.offsets", block + ".conv2_offset"),
        Rule("body.neck.laterals.#", f"backbone.fpn_lateral{level}"),
        Rule("body.neck.outputs.#", f"backbone.fpn_output{level}"),
        Rule("body.neck.extras.#", "backbone.top_block.p{0:+6}"),
    ]
    if isinstance(network, specs.RetinaNet):
        rules += [
            Rule("body.tower.#", "head.cls_subnet.{0:x2}"),
            Rule("body.classifier", "head.cls_score"),
            Rule("deltas.convs.#", "head.bbox_subnet.{0:x2}"),
            Rule("deltas.output", "head.bbox_pred"),
        ]
    else:
        rpn = "proposal_generator.rpn_head"
        several = len(network.rpn.convs) > 1
        rules += [
            Rule("rpn.head.tower.#", rpn + (".conv.conv{0}" if several else ".conv")),
            Rule("rpn.head.objectness", f"{rpn}.objectness_logits"),
            Rule("rpn.head.deltas", f"{rpn}.anchor_deltas"),
            Rule("roi_heads.box_head.convs.#", "roi_heads.box_head.conv{0:+1}"),
            Rule("roi_heads.box_head.linears.#", "roi_heads.box_head.fc{0:+1}"),
            Rule("roi_heads.box_head.classifier", "roi_heads.box_predictor.cls_score"),
            Rule("roi_heads.box_head.deltas", "roi_heads.box_predictor.bbox_pred"),
            Rule("roi_heads.mask_head.convs.#", "roi_heads.mask_head.mask_fcn{0:+1}"),
            Rule("roi_heads.mask_head.upsample", "roi_heads.mask_head.deconv"),
            Rule("roi_heads.mask_logits", "roi_heads.mask_head.predictor"),
        ]
    ignored = r"(proposal_generator\.)?anchor_generator\.cell_anchors\.\d+$|pixel_(mean|std)$"
    return Keys(rules, ignored, optional_statistics=True)


def _mmdetection(spec: specs.ModelSpec, _: Collection[str]) -> Keys:
    network = spec.network
    if isinstance(network, specs.SSD):
        rules = [
            Rule(f"body.backbone.stages.{stage}.#", f"backbone.features.{{0:x2+{first}}}")
            for stage, first in enumerate([0, 5, 10, 17, 24])
        ] + [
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

    assert isinstance(network, specs.RCNN | specs.RetinaNet)
    rules = [
        *_resnet("backbone"),
        Rule("body.neck.laterals.#", "neck.lateral_convs.{0}.conv"),
        Rule("body.neck.outputs.#", "neck.fpn_convs.{0}.conv"),
        Rule("body.neck.extras.#", f"neck.fpn_convs.{{0:+{4 - network.neck.first_stage}}}.conv"),
    ]
    if isinstance(network, specs.RetinaNet):
        rules += [
            Rule("body.tower.#", "bbox_head.cls_convs.{0}.conv"),
            Rule("body.classifier", "bbox_head.retina_cls"),
            Rule("deltas.convs.#", "bbox_head.reg_convs.{0}.conv"),
            Rule("deltas.output", "bbox_head.retina_reg"),
        ]
    else:
        several = len(network.rpn.convs) > 1
        rules += [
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
    return Keys(rules, renames=[(r"\.conv2_offset\.", ".conv2.conv_offset.")])


def _torchvision(spec: specs.ModelSpec, keys: Collection[str]) -> Keys:
    network = spec.network
    assert isinstance(network, specs.RCNN | specs.RetinaNet)

    def block(pattern: str, prefix: str) -> Rule:
        """The second version's blocks have a norm, and the first's have none."""
        normalised = any(key.endswith(f"{prefix.format(0)}.1.running_mean") for key in keys)
        return _unit(pattern, prefix) if normalised else Rule(pattern, f"{prefix}.0")

    rules = [
        *_resnet("backbone.body"),
        block("body.neck.laterals.#", "backbone.fpn.inner_blocks.{0}"),
        block("body.neck.outputs.#", "backbone.fpn.layer_blocks.{0}"),
        Rule("body.neck.extras.#", "backbone.fpn.extra_blocks.p{0:+6}"),
    ]
    bare = r"\.(?=weight$|bias$)"
    older = [
        (rf"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d){bare}", r"\1.0."),
        (rf"^rpn\.head\.conv{bare}", "rpn.head.conv.0.0."),
        *((rf"^(head\.\w+\.conv)\.{2 * n}{bare}", rf"\1.{n}.0.") for n in range(4)),
        *((rf"^(roi_heads\.mask_head)\.mask_fcn{n + 1}\.", rf"\1.{n}.0.") for n in range(4)),
    ]
    if isinstance(network, specs.RetinaNet):
        rules += [
            Rule("body.tower.#", "head.classification_head.conv.{0}.0"),
            Rule("body.classifier", "head.classification_head.cls_logits"),
            Rule("deltas.convs.#", "head.regression_head.conv.{0}.0"),
            Rule("deltas.output", "head.regression_head.bbox_reg"),
        ]
        return Keys(rules, renames=older)

    convs = len(network.box_head.convs)
    linear = f"{{0:x2+{convs + 1}}}" if convs else "fc{0:+6}"
    rules += [
        Rule("rpn.head.tower.#", "rpn.head.conv.{0}.0"),
        Rule("rpn.head.objectness", "rpn.head.cls_logits"),
        Rule("rpn.head.deltas", "rpn.head.bbox_pred"),
        block("roi_heads.box_head.convs.#", "roi_heads.box_head.{0}"),
        Rule("roi_heads.box_head.linears.#", f"roi_heads.box_head.{linear}"),
        Rule("roi_heads.box_head.classifier", "roi_heads.box_predictor.cls_score"),
        Rule("roi_heads.box_head.deltas", "roi_heads.box_predictor.bbox_pred"),
        block("roi_heads.mask_head.convs.#", "roi_heads.mask_head.{0}"),
        Rule("roi_heads.mask_head.upsample", "roi_heads.mask_predictor.conv5_mask"),
        Rule("roi_heads.mask_logits", "roi_heads.mask_predictor.mask_fcn_logits"),
    ]
    return Keys(rules, renames=older, background_first=".*")


def _transformers(_: specs.ModelSpec, __: Collection[str]) -> Keys:
    rules = [
        *_resnet("model.backbone.conv_encoder.model"),
        Rule("body.projection", "model.input_projection"),
        Rule("decoder.queries", "model.query_position_embeddings"),
        Rule("predictor.norm", "model.decoder.layernorm"),
        Rule("predictor.classifier", "class_labels_classifier"),
        Rule("predictor.boxes.#", "bbox_predictor.layers.{0}"),
    ]
    block = {"fc1": "fc1", "fc2": "fc2", "norm": "final_layer_norm"}
    for ours, theirs in [("attention", "self_attn"), ("cross", "encoder_attn")]:
        block[f"{ours}.norm"] = f"{theirs}_layer_norm"
        for part, short in [("query", "q"), ("key", "k"), ("value", "v"), ("output", "out")]:
            block[f"{ours}.{part}"] = f"{theirs}.{short}_proj"
    rules += [
        Rule(f"{half}.blocks.#.{ours}", f"model.{half}.layers.{{0}}.{theirs}")
        for half in ("encoder", "decoder")
        for ours, theirs in block.items()
    ]
    return Keys(rules)


_ORIGINS = {
    "detectron2": _detectron2,
    "mmdetection": _mmdetection,
    "rtodlab": _rtodlab,
    "torchvision": _torchvision,
    "transformers": _transformers,
    "yolact": _yolact,
}


def keys_of(origin: specs.Origin, spec: specs.ModelSpec, present: Collection[str]) -> Keys:
    """The spelling of a file from `origin` that holds the `present` keys."""
    return _ORIGINS[origin](spec, present)
