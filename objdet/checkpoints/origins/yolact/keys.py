"""Where YOLACT keeps each of objdet's layers."""

from collections.abc import Collection

from objdet import specs
from objdet.checkpoints.keys import Keys, Rule, conv_and_norm, resnet_rules

STAGES = [f"backbone.layers.{stage}" for stage in range(4)]


def keys_of(spec: specs.ModelSpec, _: Collection[str]) -> Keys:
    assert isinstance(spec.network, specs.Yolact)
    if isinstance(backbone := spec.network.backbone, specs.ResNet):
        rules = _deformable_rules(backbone) + resnet_rules("backbone", STAGES, "conv_offset_mask")
    else:
        rules = [
            conv_and_norm("body.backbone.stem", "backbone._preconv"),
            conv_and_norm("body.backbone.stages.#.0", "backbone.layers.{0}.0"),
            conv_and_norm("body.backbone.stages.#.#.conv#", "backbone.layers.{0}.{1}.conv{2}"),
        ]
    rules += [
        # Its FPN lists the three levels from the coarsest down.
        Rule("body.neck.laterals.#", lambda n: f"fpn.lat_layers.{2 - n}"),
        Rule("body.neck.outputs.#", lambda n: f"fpn.pred_layers.{2 - n}"),
        Rule("body.neck.extras.#", "fpn.downsample_layers.{0}"),
        Rule("body.shared", "prediction_layers.0.upfeature.0"),
        Rule("body.classifier", "prediction_layers.0.conf_layer"),
        Rule("deltas.output", "prediction_layers.0.bbox_layer"),
        Rule("coefficients.output", "prediction_layers.0.mask_layer"),
        Rule("protonet.convs.#", lambda n: f"proto_net.{2 * n}"),
        Rule("protonet.fine", "proto_net.8"),
        Rule("protonet.output", "proto_net.10"),
        Rule("rescorer.convs.#", lambda n: f"maskiou_net.maskiou_net.{2 * n}"),
        Rule("rescorer.output", "maskiou_net.maskiou_net.10"),
    ]
    ignored = r"semantic_seg_conv\.|fpn\.downsample_layers\.[2-9]|backbone\.layer\d"
    return Keys(rules, ignored, background_first="body.classifier")


def _deformable_rules(backbone: specs.ResNet) -> list[Rule]:
    """A deformable convolution has a bias as well as a norm."""
    rules = []
    for stage, blocks in enumerate(backbone.deformable):
        for block in blocks:
            ours, theirs = f"body.backbone.stages.{stage}.{block}", f"{STAGES[stage]}.{block}"
            rules.append(Rule(f"{ours}.conv2", f"{theirs}.conv2", f"{theirs}.bn2", biased=True))
    return rules
