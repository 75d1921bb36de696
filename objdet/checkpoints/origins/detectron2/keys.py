"""Where Detectron2 keeps each of objdet's layers."""

from collections.abc import Collection

from objdet import specs
from objdet.checkpoints.keys import Keys, Prefix, Rule, inside, roi_stages, with_norm


def keys_of(spec: specs.ModelSpec, keys: Collection[str]) -> Keys:
    network = spec.network
    assert isinstance(network, specs.RCNN | specs.RetinaNet)
    finest = network.neck.first_stage + 2  # Level n has a stride of 2 ** n.
    norm = network.neck.norm
    rules = [
        *_resnet_rules("backbone.bottom_up"),
        _conv("body.neck.laterals.#", lambda n: f"backbone.fpn_lateral{finest + n}", norm),
        _conv("body.neck.outputs.#", lambda n: f"backbone.fpn_output{finest + n}", norm),
        Rule("body.neck.extras.#", lambda n: f"backbone.top_block.p{n + 6}"),
        *(_rcnn(network) if isinstance(network, specs.RCNN) else _retinanet(network, keys)),
    ]
    ignored = r"(proposal_generator\.)?anchor_generator\.cell_anchors\.\d+$|pixel_(mean|std)$"
    return Keys(rules, ignored, optional_statistics=True)


def _conv(pattern: str, prefix: Prefix, norm: specs.Norm | None) -> Rule:
    return with_norm(pattern, prefix, inside(prefix, "norm"), norm)


def _retinanet(network: specs.RetinaNet, keys: Collection[str]) -> list[Rule]:
    def tower(ours: str, theirs: str) -> Rule:
        """One sequence of convolutions, norms and ReLUs. Its convolutions keep their biases."""
        if network.class_norm is None:
            return Rule(f"{ours}.#", lambda n: f"{theirs}.{2 * n}")
        # A layer's last number is its place in the tower, after its level if each has a tower.
        rule = Rule(
            f"{ours}{'.#' * network.towers_per_level}.#",
            lambda *numbers: f"{theirs}.{3 * numbers[-1]}",
            lambda *numbers: f"{theirs}.{3 * numbers[-1] + 1}",
            biased=True,
        )
        # Older releases kept one set of statistics for all levels.
        if network.towers_per_level and f"{theirs}.1.0.running_mean" in keys:
            return rule._replace(statistics=lambda level, n: f"{theirs}.{3 * n + 1}.{level}")
        return rule

    return [
        tower("body.tower", "head.cls_subnet"),
        Rule("body.classifier", "head.cls_score"),
        tower("deltas.convs" if network.defers_box_tower else "body.box_tower", "head.bbox_subnet"),
        Rule("deltas.output", "head.bbox_pred"),
    ]


def _rcnn(network: specs.RCNN) -> list[Rule]:
    rpn, several = "proposal_generator.rpn_head", len(network.rpn.convs) > 1
    rules = [
        Rule("rpn.head.tower.#", rpn + (".conv.conv{0}" if several else ".conv")),
        Rule("rpn.head.objectness", f"{rpn}.objectness_logits"),
        Rule("rpn.head.deltas", f"{rpn}.anchor_deltas"),
    ]
    for ours, suffix, stage in roi_stages(network):
        rules += _box_head(f"{ours}.box_head", suffix, stage.box_head)
    if (masks := network.mask_head) is not None:
        theirs = "roi_heads.mask_head"
        rules += [
            _conv("roi_heads.mask_head.convs.#", lambda n: f"{theirs}.mask_fcn{n + 1}", masks.norm),
            Rule("roi_heads.mask_head.upsample", f"{theirs}.deconv"),
            Rule("roi_heads.mask_logits", f"{theirs}.predictor"),
        ]
    return rules


def _box_head(ours: str, suffix: str, spec: specs.BoxHead) -> list[Rule]:
    head, predictor = f"roi_heads.box_head{suffix}", f"roi_heads.box_predictor{suffix}"
    return [
        _conv(f"{ours}.convs.#", lambda n: f"{head}.conv{n + 1}", spec.norm),
        Rule(f"{ours}.linears.#", lambda n: f"{head}.fc{n + 1}"),
        Rule(f"{ours}.classifier", f"{predictor}.cls_score"),
        Rule(f"{ours}.deltas", f"{predictor}.bbox_pred"),
    ]


def _resnet_rules(root: str) -> list[Rule]:
    rules = [Rule("body.backbone.stem", f"{root}.stem.conv1", f"{root}.stem.conv1.norm")]
    for index, stage in enumerate(["res2", "res3", "res4", "res5"]):
        ours, theirs = f"body.backbone.stages.{index}.#", f"{root}.{stage}" + ".{0}"
        rules += [
            Rule(f"{ours}.conv#", theirs + ".conv{1}", theirs + ".conv{1}.norm"),
            Rule(f"{ours}.conv2.offsets", f"{theirs}.conv2_offset"),
            Rule(f"{ours}.shortcut", f"{theirs}.shortcut", f"{theirs}.shortcut.norm"),
        ]
    return rules
