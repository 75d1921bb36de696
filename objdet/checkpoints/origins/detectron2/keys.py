"""Where Detectron2 keeps each of objdet's layers."""

from collections.abc import Collection

from objdet import specs
from objdet.checkpoints.keys import Keys, Rule


def keys_of(spec: specs.ModelSpec, _: Collection[str]) -> Keys:
    network = spec.network
    assert isinstance(network, specs.RCNN | specs.RetinaNet)
    finest = network.neck.first_stage + 2  # Level n has a stride of 2 ** n.
    rules = [
        *_resnet_rules("backbone.bottom_up"),
        Rule("body.neck.laterals.#", lambda n: f"backbone.fpn_lateral{finest + n}"),
        Rule("body.neck.outputs.#", lambda n: f"backbone.fpn_output{finest + n}"),
        Rule("body.neck.extras.#", lambda n: f"backbone.top_block.p{n + 6}"),
    ]
    if isinstance(network, specs.RetinaNet):
        rules += [
            Rule("body.tower.#", lambda n: f"head.cls_subnet.{2 * n}"),
            Rule("body.classifier", "head.cls_score"),
            Rule("deltas.convs.#", lambda n: f"head.bbox_subnet.{2 * n}"),
            Rule("deltas.output", "head.bbox_pred"),
        ]
    else:
        rpn = "proposal_generator.rpn_head"
        several = len(network.rpn.convs) > 1
        rules += [
            Rule("rpn.head.tower.#", rpn + (".conv.conv{0}" if several else ".conv")),
            Rule("rpn.head.objectness", f"{rpn}.objectness_logits"),
            Rule("rpn.head.deltas", f"{rpn}.anchor_deltas"),
            Rule("roi_heads.box_head.convs.#", lambda n: f"roi_heads.box_head.conv{n + 1}"),
            Rule("roi_heads.box_head.linears.#", lambda n: f"roi_heads.box_head.fc{n + 1}"),
            Rule("roi_heads.box_head.classifier", "roi_heads.box_predictor.cls_score"),
            Rule("roi_heads.box_head.deltas", "roi_heads.box_predictor.bbox_pred"),
            Rule("roi_heads.mask_head.convs.#", lambda n: f"roi_heads.mask_head.mask_fcn{n + 1}"),
            Rule("roi_heads.mask_head.upsample", "roi_heads.mask_head.deconv"),
            Rule("roi_heads.mask_logits", "roi_heads.mask_head.predictor"),
        ]
    ignored = r"(proposal_generator\.)?anchor_generator\.cell_anchors\.\d+$|pixel_(mean|std)$"
    return Keys(rules, ignored, optional_statistics=True)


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
