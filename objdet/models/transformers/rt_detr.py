"""RT-DETR (Zhao et al., 2024), its second version, and D-FINE (Peng et al., 2025)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from objdet.models.detr import QueryHeads
from objdet.models.transformers.attention import DeformableAttention, SelfAttention
from objdet.models.transformers.backbones import BACKBONES
from objdet.models.transformers.hybrid_encoder import HybridEncoder
from objdet.models.transformers.rewrite import (
    Config,
    FixedStage,
    Rewrite,
    Twin,
    cell_boxes,
    counting,
    run_stage,
)
from objdet.models.transformers.tensors import ACTIVATION_NAMES, Tensors
from objdet.nn.layers import nchw, nhwc
from objdet.ops.candidates import gather_rows
from objdet.ops.resize import Size

# Keeps the logit of a box's coordinate finite.
_LOGIT_EPS = 1e-5


class _Body(FixedStage):
    """Gives the levels' cells in a row, [batch, 1, cells, width], and each one's best logit."""

    def __init__(self, model: Tensors, config: Config, size: Size, levels: Sequence[Size]) -> None:
        super().__init__(size)
        backbone = config["backbone_config"]
        self.backbone = BACKBONES[backbone["model_type"]](model / "backbone.model", backbone)
        self.encoder = HybridEncoder(model, config, levels)
        projections = model.each("decoder_input_proj")
        self.projections = nn.ModuleList(
            [part.folded(0, 1, config["batch_norm_eps"]).conv() for part in projections]
            or [nn.Identity() for _ in levels]
        )
        self.score = nn.Sequential(
            model.weights("enc_output.0").linear(),
            model.norm("enc_output.1", config["layer_norm_eps"], precise=False),
            model.weights("enc_score_head").linear(),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        levels = zip(self.projections, self.encoder(self.backbone(nchw(images))), strict=True)
        memory = torch.cat([nhwc(project(x)).flatten(1, 2) for project, x in levels], dim=1)
        return memory[:, None], self.score(memory).float().amax(2)


class _DecoderLayer(Twin):
    twin_of = "DecoderLayer"

    def __init__(self, tensors: Tensors, config: Config, levels: Sequence[Size]) -> None:
        super().__init__()
        heads, eps = config["decoder_attention_heads"], config["layer_norm_eps"]
        self.attention = SelfAttention(tensors / "self_attn", heads)
        points, reach = config["decoder_n_points"], config.get("decoder_offset_scale", 0.5)
        points = points if isinstance(points, list) else [points] * len(levels)
        self.cross = DeformableAttention(tensors / "encoder_attn", levels, heads, points, reach)
        # D-FINE weighs the two sides of that sum.
        self.gate = tensors.weights("gateway.gate").linear() if tensors.has("gateway") else None
        self.mlp = tensors.mlp("mlp", ACTIVATION_NAMES[config["decoder_activation_function"]])
        self.norm1 = tensors.norm("self_attn_layer_norm", eps)
        self.norm2 = (
            tensors.norm("gateway.norm")
            if self.gate
            else tensors.norm("encoder_attn_layer_norm", eps)
        )
        self.norm3 = tensors.norm("final_layer_norm", eps)

    def forward(self, x: Tensor, positions: Tensor, boxes: Tensor, memory: Tensor) -> Tensor:
        x = self.norm1(x + self.attention(x, positions))
        sampled = self.cross(x + positions, boxes, memory)
        if self.gate:
            both = torch.cat([x, sampled.float()], dim=2)
            x, sampled = (both * self.gate(both).float().sigmoid_()).chunk(2, dim=2)
        x = self.norm2(x + sampled)
        output: Tensor = self.norm3(x + self.mlp(x))
        return output


class RtDetr(Rewrite):
    """Each decoder layer moves the boxes that the next one samples around."""

    anchors: Tensor
    is_inside: Tensor
    edge_score: Tensor

    def __init__(self, tensors: Tensors, config: Config, size: Size) -> None:
        super().__init__(config)
        model, eps = tensors / "model", config["layer_norm_eps"]
        levels = [(size[0] // stride, size[1] // stride) for stride in config["feat_strides"]]
        self.body = _Body(model, config, size, levels)
        self.project = nn.Sequential(
            model.weights("enc_output.0").linear(precise=True), model.norm("enc_output.1", eps)
        )
        self.propose = model.mlp("enc_bbox_head", "relu", precise=True)
        # A cell at the edge has zeros for features, and the whole image for a box.
        boxes, is_inside = cell_boxes(levels)
        largest = torch.finfo(torch.float32).max
        self.register_buffer("anchors", boxes.logit().masked_fill(~is_inside[:, None], largest))
        self.register_buffer("is_inside", is_inside)
        self.register_buffer(
            "edge_score", self.body.score(boxes.new_zeros(config["d_model"])).max()
        )

        decoder, depth = model / "decoder", config["decoder_layers"]
        depth = config.get("eval_idx", -1) % depth + 1
        self.place = nn.Sequential(
            decoder.weights("query_pos_head.layers.0").linear("relu", precise=True),
            decoder.weights("query_pos_head.layers.1").linear(),
        )
        self.layers = nn.ModuleList(
            _DecoderLayer(decoder / f"layers.{index}", config, levels) for index in range(depth)
        )
        self.regressors = nn.ModuleList(
            decoder.mlp(f"bbox_embed.{index}", "relu", precise=True) for index in range(depth)
        )
        self.classifier = decoder.weights(f"class_embed.{depth - 1}").linear(precise=True)

    def encode(self, images: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        memory, scores = run_stage(self.body, images)
        return scores.where(self.is_inside, self.edge_score), [memory[:, 0]]

    def refine(self, features: Sequence[Tensor], cells: Tensor) -> QueryHeads:
        (memory,) = features
        x = self.project(gather_rows(memory, cells) * self.is_inside[cells, None])
        return self.run_layers(x, (self.propose(x) + self.anchors[cells]).sigmoid(), memory)

    def run_layers(self, x: Tensor, boxes: Tensor, memory: Tensor) -> QueryHeads:
        for layer, regressor in zip(self.layers, self.regressors, strict=True):
            x = layer(x, self.place(boxes).float(), boxes, memory)
            boxes = _moved(boxes, regressor(x))
        return QueryHeads(self.classifier(x), boxes)


class DFine(RtDetr):
    """The first layer gives boxes, and each layer adds to the logits of their edges' offsets.

    How sharp those distributions are goes into the scores.
    """

    bin_offsets: Tensor

    def __init__(self, tensors: Tensors, config: Config, size: Size) -> None:
        super().__init__(tensors, config, size)
        decoder = tensors / "model.decoder"
        self.first_regressor = decoder.mlp("pre_bbox_head", "relu", precise=True)
        quality = f"lqe_layers.{len(self.layers) - 1}.reg_conf"
        self.quality = decoder.mlp(quality, "relu", precise=True)
        self.top_bins = config["top_prob_values"]
        # Offsets, over the box's size, grow geometrically from the middle bin.
        scale, half = decoder["reg_scale"].abs(), config["max_num_bins"] // 2
        bound = decoder["up"].abs() * scale
        steps = torch.cat([(bound + 1) ** (counting(half) / (half - 1)) - 1, 2 * bound])
        self.register_buffer("bin_offsets", torch.cat([-steps[1:].flip(0), steps]) / scale)

    def run_layers(self, x: Tensor, boxes: Tensor, memory: Tensor) -> QueryHeads:
        earlier = logits = x.new_zeros(())
        for index, (layer, regressor) in enumerate(zip(self.layers, self.regressors, strict=True)):
            x = layer(x, self.place(boxes).float().clamp_(-10, 10), boxes, memory)
            if index == 0:
                centres, sizes = _moved(boxes, self.first_regressor(x)).chunk(2, dim=2)
            logits, earlier = regressor(x + earlier) + logits, x
            chances = logits.unflatten(2, (4, -1)).softmax(3)
            before, after = (chances * self.bin_offsets).sum(3).chunk(2, dim=2)
            moved = centres + (after - before) * sizes / 2, (1 + before + after) * sizes
            boxes = torch.cat(moved, dim=2)
        top = chances.topk(self.top_bins).values
        sharpness = torch.cat([top, top.mean(3, keepdim=True)], dim=3).flatten(2)
        return QueryHeads(self.classifier(x) + self.quality(sharpness), boxes)


def _moved(boxes: Tensor, deltas: Tensor) -> Tensor:
    odds = boxes.clamp(min=_LOGIT_EPS) / (1 - boxes).clamp(min=_LOGIT_EPS)
    return (odds.log() + deltas).sigmoid()
