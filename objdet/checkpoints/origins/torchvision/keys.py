"""Where torchvision keeps each of objdet's layers."""

from collections.abc import Collection

from objdet import specs
from objdet.checkpoints.keys import Keys, Rule, conv_and_norm, resnet_rules


def keys_of(spec: specs.ModelSpec, keys: Collection[str]) -> Keys:
    network = spec.network
    assert isinstance(network, specs.RCNN | specs.RetinaNet)

    def block(pattern: str, prefix: str) -> Rule:
        """The second version's blocks have a norm, and the first's have none."""
        normalised = f"{prefix.format(0)}.1.weight" in keys
        return conv_and_norm(pattern, prefix) if normalised else Rule(pattern, f"{prefix}.0")

    rules = [
        *resnet_rules("backbone.body"),
        block("body.neck.laterals.#", "backbone.fpn.inner_blocks.{0}"),
        block("body.neck.outputs.#", "backbone.fpn.layer_blocks.{0}"),
        Rule("body.neck.extras.#", lambda n: f"backbone.fpn.extra_blocks.p{n + 6}"),
    ]
    # Before 0.13, these were bare convolutions, each without a `Sequential` around it.
    bare = r"\.(?=weight$|bias$)"
    older = [
        (rf"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d){bare}", r"\1.0."),
        (rf"^rpn\.head\.conv{bare}", "rpn.head.conv.0.0."),
        *((rf"^(head\.\w+\.conv)\.{2 * n}{bare}", rf"\1.{n}.0.") for n in range(4)),
        *((rf"^(roi_heads\.mask_head)\.mask_fcn{n + 1}\.", rf"\1.{n}.0.") for n in range(4)),
    ]
    if isinstance(network, specs.RetinaNet):
        rules += [
            block("body.tower.#", "head.classification_head.conv.{0}"),
            Rule("body.classifier", "head.classification_head.cls_logits"),
            block("(?:deltas.convs|body.box_tower).#", "head.regression_head.conv.{0}"),
            Rule("deltas.output", "head.regression_head.bbox_reg"),
        ]
        return Keys(rules, renames=older)

    convs = len(network.box_head.convs)

    def linear(n: int) -> str:
        """The second version's head is one sequence: convolutions, a flatten, layers and ReLUs."""
        return (
            f"roi_heads.box_head.{convs + 1 + 2 * n}" if convs else f"roi_heads.box_head.fc{6 + n}"
        )

    rules += [
        Rule("rpn.head.tower.#", "rpn.head.conv.{0}.0"),
        Rule("rpn.head.objectness", "rpn.head.cls_logits"),
        Rule("rpn.head.deltas", "rpn.head.bbox_pred"),
        block("roi_heads.box_head.convs.#", "roi_heads.box_head.{0}"),
        Rule("roi_heads.box_head.linears.#", linear),
        Rule("roi_heads.box_head.classifier", "roi_heads.box_predictor.cls_score"),
        Rule("roi_heads.box_head.deltas", "roi_heads.box_predictor.bbox_pred"),
        block("roi_heads.mask_head.convs.#", "roi_heads.mask_head.{0}"),
        Rule("roi_heads.mask_head.upsample", "roi_heads.mask_predictor.conv5_mask"),
        Rule("roi_heads.mask_logits", "roi_heads.mask_predictor.mask_fcn_logits"),
    ]
    return Keys(rules, renames=older, background_first=".*")
