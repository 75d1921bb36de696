"""Where transformers' DETR keeps each of objdet's layers."""

from collections.abc import Collection

from objdet import specs
from objdet.checkpoints.keys import Keys, Rule, resnet_rules


def keys_of(_: specs.ModelSpec, __: Collection[str]) -> Keys:
    rules = [
        *resnet_rules("model.backbone.conv_encoder.model"),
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
