"""Where MMDetection keeps each of objdet's layers."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from objdet import specs
from objdet.checkpoints.keys import Keys, Prefix, Rule, inside, resnet_rules, roi_stages, with_norm

# Where each stage starts in VGG's `features`, in which convolutions and ReLUs alternate.
_VGG_STAGES = (0, 5, 10, 17, 24)
_RENAMES = [
    (r"\.conv2_offset\.", ".conv2.conv_offset."),  # An older spelling.
    (r"\.relative_position_bias_table$", r"\g<0>.weight"),
]
# Some files hold stale pixel statistics, where the config's count.
_PIXEL_STATISTICS = r"data_preprocessor\.(mean|std)$"
# Row numbers that follow from the window's side, and the norms of stages that no neck reads.
_UNUSED_IN_SWIN = r"backbone\.(.*\.relative_position_index|norm\d\.\w+)$"


def keys_of(spec: specs.ModelSpec, _: Collection[str]) -> Keys:
    keys = _FAMILIES[type(spec.network)](spec.network)
    return replace(keys, ignored="|".join(filter(None, [keys.ignored, _PIXEL_STATISTICS])))


def _norm_name(norm: specs.Norm | None) -> str:
    return "gn" if norm and norm.kind == "group" else "bn"


def _module(pattern: str, prefix: Prefix, norm: specs.Norm | None) -> Rule:
    """A `ConvModule`, which holds a convolution and its norm."""
    return with_norm(pattern, inside(prefix, "conv"), inside(prefix, _norm_name(norm)), norm)


def _swin(spec: specs.Swin, first_stage: int) -> list[Rule]:
    ours, theirs = "body.backbone.stages.#.blocks.#", "backbone.stages.{0}.blocks.{1}"

    def merging(stage: int) -> str:
        return f"backbone.stages.{stage - 1}.downsample"

    return [
        Rule("body.backbone.stem", "backbone.patch_embed.projection"),
        Rule("body.backbone.stem_norm", "backbone.patch_embed.norm"),
        Rule(f"{ours}.norm#", theirs + ".norm{2}"),
        Rule(f"{ours}.qkv", f"{theirs}.attn.w_msa.qkv", biased=spec.qkv_bias),
        Rule(f"{ours}.positions", f"{theirs}.attn.w_msa.relative_position_bias_table"),
        Rule(f"{ours}.output", f"{theirs}.attn.w_msa.proj"),
        Rule(f"{ours}.fc1", f"{theirs}.ffn.layers.0.0"),
        Rule(f"{ours}.fc2", f"{theirs}.ffn.layers.1"),
        Rule("body.backbone.stages.#.merging.norm", inside(merging, "norm")),
        Rule(
            "body.backbone.stages.#.merging.reduction", inside(merging, "reduction"), biased=False
        ),
        Rule("body.backbone.norms.#", lambda n: f"backbone.norm{first_stage + n}"),
    ]


def _on_fpn(network: specs.RCNN | specs.RetinaNet, heads: list[Rule]) -> Keys:
    backbone, neck = network.backbone, network.neck
    outputs = 4 - neck.first_stage  # The extra levels' convolutions follow these in one list.
    lateral_norm = neck.norm if neck.lateral_norm else None
    rules = [
        _module("body.neck.laterals.#", "neck.lateral_convs.{0}", lateral_norm),
        _module("body.neck.outputs.#", "neck.fpn_convs.{0}", neck.norm),
        _module("body.neck.extras.#", lambda n: f"neck.fpn_convs.{outputs + n}", neck.norm),
        *heads,
    ]
    if isinstance(backbone, specs.Swin):
        return Keys([*_swin(backbone, neck.first_stage), *rules], _UNUSED_IN_SWIN, _RENAMES)
    assert isinstance(backbone, specs.ResNet)
    return Keys([*resnet_rules("backbone", norm=_norm_name(backbone.norm)), *rules], None, _RENAMES)


def _rcnn(network: specs.RCNN) -> Keys:
    several = len(network.rpn.convs) > 1
    rules = [
        Rule("rpn.head.tower.#", "rpn_head.rpn_conv" + (".{0}.conv" if several else "")),
        Rule("rpn.head.objectness", "rpn_head.rpn_cls"),
        Rule("rpn.head.deltas", "rpn_head.rpn_reg"),
    ]
    for ours, suffix, stage in roi_stages(network):
        boxes, masks = f"roi_head.bbox_head{suffix}", f"roi_head.mask_head{suffix}"
        mask_norm = stage.mask_head.norm if stage.mask_head else None
        rules += [
            _module(f"{ours}.box_head.convs.#", boxes + ".shared_convs.{0}", stage.box_head.norm),
            Rule(f"{ours}.box_head.linears.#", boxes + ".shared_fcs.{0}"),
            Rule(f"{ours}.box_head.classifier", f"{boxes}.fc_cls"),
            Rule(f"{ours}.box_head.deltas", f"{boxes}.fc_reg"),
            _module(f"{ours}.mask_head.convs.#", masks + ".convs.{0}", mask_norm),
            Rule(f"{ours}.mask_head.upsample", f"{masks}.upsample"),
            Rule(f"{ours}.mask_logits", f"{masks}.conv_logits"),
        ]
    return _on_fpn(network, rules)


def _retinanet(network: specs.RetinaNet) -> Keys:
    rules = [
        _module("body.tower.#", "bbox_head.cls_convs.{0}", network.class_norm),
        Rule("body.classifier", "bbox_head.retina_cls"),
        _module("(?:deltas.convs|body.box_tower).#", "bbox_head.reg_convs.{0}", network.box_norm),
        Rule("deltas.output", "bbox_head.retina_reg"),
    ]
    return _on_fpn(network, rules)


def _unit(pattern: str, prefix: Prefix, unit: specs.Unit) -> list[Rule]:
    """For a unit that is whole, and for one that is separable."""
    halves = [
        _module(f"{pattern}.{half}", inside(prefix, f"{half}_conv"), unit.norm)
        for half in ("depthwise", "pointwise")
    ]
    return [_module(pattern, prefix, unit.norm), *halves]


def _csp_layer(pattern: str, prefix: str, unit: specs.Unit) -> list[Rule]:
    return [
        *(
            _module(f"{pattern}.{name}", f"{prefix}.{name}_conv", unit.norm)
            for name in ("main", "short", "final")
        ),
        *_unit(f"{pattern}.blocks.#.conv#", prefix + ".blocks.{0}.conv{1}", unit),
        Rule(f"{pattern}.attention", f"{prefix}.attention.fc"),
    ]


def _cspnext_and_pafpn(backbone: specs.CspNext, neck: specs.PAFPN) -> list[Rule]:
    unit, last = backbone.unit, len(backbone.blocks) - 1
    rules = [
        _module("body.backbone.stem.#", "backbone.stem.{0}", unit.norm),
        _module("body.neck.reducers.#", "neck.reduce_layers.{0}", neck.unit.norm),
        *_unit("body.neck.downsamplers.#", "neck.downsamples.{0}", neck.unit),
        *_unit("body.neck.outputs.#", "neck.out_convs.{0}", neck.unit),
    ]
    for n in range(last + 1):
        ours, theirs = f"body.backbone.stages.{n}", f"backbone.stage{n + 1}"
        rules += [
            *_unit(f"{ours}.downsample", f"{theirs}.0", unit),
            _module(f"{ours}.pooling.conv#", theirs + ".1.conv{0}", unit.norm),
            *_csp_layer(f"{ours}.csp", f"{theirs}.{2 if n == last else 1}", unit),
        ]
    for n in range(last - neck.first_stage):
        for path in ("top_down", "bottom_up"):
            rules += _csp_layer(f"body.neck.{path}.{n}", f"neck.{path}_blocks.{n}", neck.unit)
    return rules


def _rtmdet(network: specs.RTMDet) -> Keys:
    """A file lists a shared tensor under each of its names, and upstream keeps the last."""
    head, last = network.head, len(network.head.strides) - 1

    def tower(pattern: str, name: str) -> list[Rule]:
        whole, *halves = _unit(pattern, f"bbox_head.{name}" + ".{0}.{1}", head.unit)
        if head.shares_convs:
            whole = whole._replace(prefix=f"bbox_head.{name}.{last}" + ".{1}.conv")
        return [whole, *halves]

    rules = [
        Rule("body.classifiers.#", "bbox_head.rtm_cls.{0}"),
        *tower("body.class_towers.#.#", "reg_convs" if network.masks else "cls_convs"),
        *tower("body.box_towers.#.#", "reg_convs"),
        *tower("boxes.#.convs.#", "reg_convs"),
        Rule("boxes.#.output", "bbox_head.rtm_reg.{0}"),
        Rule("objectness.#", "bbox_head.rtm_obj.{0}"),
        _module("kernels.#.convs.#", "bbox_head.kernel_convs.{0}.{1}", head.unit.norm),
        Rule("kernels.#.output", "bbox_head.rtm_kernel.{0}"),
        Rule("protonet.fusion", "bbox_head.mask_head.fusion_conv"),
        _module("protonet.convs.#", "bbox_head.mask_head.stacked_convs.{0}", head.unit.norm),
        Rule("protonet.output", "bbox_head.mask_head.projection"),
        *_cspnext_and_pafpn(network.backbone, network.neck),
    ]
    copies = [rf"bbox_head\.(cls|reg)_convs\.[0-{last}]\.\d+\.conv\."] * head.shares_convs
    copies += [r"bbox_head\.cls_convs\."] * (network.masks is not None)
    return Keys(rules, "|".join(copies))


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
    specs.RTMDet: _rtmdet,
    specs.SSD: _ssd,
}
