"""RF-DETR (Robinson et al., 2025), with or without masks."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.models.detr import QueryHeads
from objdet.models.transformers.attention import DeformableAttention, SelfAttention
from objdet.models.transformers.dinov2 import Dinov2
from objdet.models.transformers.rewrite import (
    Config,
    FixedStage,
    Rewrite,
    Twin,
    cell_boxes,
    counting,
    run_stage,
)
from objdet.models.transformers.tensors import ACTIVATION_NAMES, Tensors, Weights
from objdet.nn.layers import nchw, nhwc
from objdet.ops.activations import ACTIVATIONS
from objdet.ops.candidates import gather_rows
from objdet.ops.resize import Size

# Of the norms for which the config's is not used.
_FIXED_EPS = 1e-6


class _NormedConv(nn.Module):
    """Maps are NHWC on both sides. A 1 x 1 is a linear layer, which int8 treats more gently."""

    def __init__(self, tensors: Tensors, config: Config) -> None:
        super().__init__()
        weights = tensors.weights("conv")
        self.is_linear = weights.weight.shape[2] == 1
        self.conv = weights.linear() if self.is_linear else weights.conv()
        self.norm = tensors.norm("norm", config["layer_norm_eps"], precise=False)
        self.activate = ACTIVATIONS[ACTIVATION_NAMES[config["activation_function"]]].apply

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x) if self.is_linear else nhwc(self.conv(nchw(x)))
        return self.activate(self.norm(x))


class _Body(FixedStage):
    """The backbone and its projector, a C2f block. Gives [batch, cells, width]."""

    def __init__(self, tensors: Tensors, config: Config, size: Size) -> None:
        super().__init__(size)
        self.backbone = Dinov2(tensors / "backbone", config["backbone_config"], size[0])
        block = tensors / "projector.projector_layer"
        self.first, self.last = (_NormedConv(block / f"conv{n}", config) for n in "12")
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(*(_NormedConv(bottleneck / f"conv{n}", config) for n in "12"))
            for bottleneck in block.each("bottlenecks")
        )
        self.norm = tensors.norm("projector.layer_norm", _FIXED_EPS)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        maps = [self.first(self.backbone(images))]
        x = maps[0].chunk(2, dim=3)[1]
        for bottleneck in self.bottlenecks:
            maps.append(x := bottleneck(x))
        return (self.norm(self.last(torch.cat(maps, dim=3))).flatten(1, 2),)


class _DecoderLayer(Twin):
    twin_of = "DecoderLayer"

    def __init__(self, tensors: Tensors, config: Config, grid: Size) -> None:
        super().__init__()
        self.attention = SelfAttention(
            tensors / "self_attn", config["decoder_self_attention_heads"]
        )
        heads, points = config["decoder_cross_attention_heads"], [config["decoder_n_points"]]
        self.cross = DeformableAttention(tensors / "cross_attn", [grid], heads, points, 0.5)
        self.mlp = tensors.mlp("mlp", ACTIVATION_NAMES[config["decoder_activation_function"]])
        names = "self_attn_layer_norm", "cross_attn_layer_norm", "layer_norm"
        self.norm1, self.norm2, self.norm3 = map(tensors.norm, names)

    def forward(self, x: Tensor, positions: Tensor, boxes: Tensor, memory: Tensor) -> Tensor:
        x = self.norm1(x + self.attention(x, positions))
        x = self.norm2(x + self.cross(x + positions, boxes, memory))
        output: Tensor = self.norm3(x + self.mlp(x))
        return output


class _PixelBlock(nn.Module):
    def __init__(self, tensors: Tensors, config: Config) -> None:
        super().__init__()
        activation = ACTIVATION_NAMES[config["segmentation_head_activation_function"]]
        self.depthwise = tensors.weights("depthwise_conv").conv(depthwise=True)
        self.norm = tensors.norm("layernorm", _FIXED_EPS, precise=False)
        self.pointwise = tensors.weights("pointwise_conv").linear(activation)

    def forward(self, x: Tensor, size: list[int]) -> Tensor:
        """`x` is [batch, pixels, width]. OpenVINO would transpose a map at every step."""
        mixed = nhwc(self.depthwise(nchw(x.unflatten(1, size)))).flatten(1, 2)
        output: Tensor = self.pointwise(self.norm(mixed)).add_(x)
        return output


class _Pixels(FixedStage):
    """The features whose product with a query is its mask."""

    def __init__(self, tensors: Tensors, config: Config, grid: Size, size: Size) -> None:
        super().__init__(grid, config["d_model"])
        self.size = [side // config["mask_downsample_ratio"] for side in size]
        self.blocks = nn.ModuleList(_PixelBlock(part, config) for part in tensors.each("blocks"))

    def forward(self, x: Tensor) -> tuple[Tensor]:
        x = x.to(next(self.buffers()).dtype)
        x = nhwc(F.interpolate(nchw(x), self.size, mode="bilinear")).flatten(1, 2)
        for block in self.blocks:
            x = block(x, self.size)
        return (x.unflatten(1, self.size),)


class _MaskHead(nn.Module):
    """The pixels' last projection is applied to the queries, which are far fewer."""

    def __init__(self, tensors: Tensors, config: Config, grid: Size, size: Size) -> None:
        super().__init__()
        self.grid, self.pixels = grid, _Pixels(tensors, config, grid, size)
        activation = ACTIVATION_NAMES[config["segmentation_head_activation_function"]]
        self.norm = tensors.norm("query_features_block.norm")
        self.mlp = tensors.mlp("query_features_block.mlp", activation)
        weight, bias = tensors.weights("spatial_features_proj")
        transposed = torch.cat([weight.flatten(1).T, bias[None]])
        shift = F.pad(tensors["segmentation_bias"], (len(bias), 0))
        kernels = Weights(transposed, shift).after(tensors.weights("query_features_proj"))
        self.kernels = kernels.linear(precise=True)

    def forward(self, memory: Tensor, queries: Tensor, indices: Tensor) -> Tensor:
        (pixels,) = run_stage(self.pixels, memory.unflatten(1, self.grid))
        x = gather_rows(queries, indices)
        kernels = self.kernels(x + self.mlp(self.norm(x)))
        products = kernels[..., :-1].to(pixels.dtype) @ pixels.flatten(1, 2).mT
        masks: Tensor = products.float().add_(kernels[..., -1:]).unflatten(2, pixels.shape[1:3])
        return masks


class RfDetr(Rewrite):
    proposals: Tensor
    at_edges: Tensor
    first_queries: Tensor
    first_deltas: Tensor
    frequencies: Tensor
    phases: Tensor

    def __init__(self, tensors: Tensors, config: Config, size: Size) -> None:
        super().__init__(config)
        has_masks = tensors.has("segmentation_bias")
        detector = tensors / "model" if has_masks else tensors
        model, width = detector / "model", config["d_model"]
        self.body = _Body(model / "backbone", config, size)
        grid = (self.body.backbone.cells,) * 2
        # Training has several groups of queries, and predicting only the first.
        self.project = nn.Sequential(
            model.weights("enc_output.0").linear(precise=True), model.norm("enc_output_norm.0")
        )
        self.score = model.weights("enc_out_class_embed.0").linear(precise=True)
        self.propose = model.mlp("enc_out_bbox_embed.0", "relu", precise=True)
        proposals, is_inside = cell_boxes([grid])
        self.register_buffer("proposals", proposals)
        self.register_buffer("at_edges", ~is_inside)
        self.register_buffer("first_queries", model["query_feat.weight"][: self.queries])
        self.register_buffer("first_deltas", model["reference_point_embed.weight"][: self.queries])
        channels = counting(width // 2)
        frequencies = 2 * math.pi / 10000 ** (channels // 2 / (width // 4))
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("phases", channels % 2 * (math.pi / 2))  # Sines and cosines alternate.
        self.place = model.mlp("decoder.ref_point_head", "relu")
        layers = model.each("decoder.layers")
        self.layers = nn.ModuleList(_DecoderLayer(layer, config, grid) for layer in layers)
        self.norm = model.norm("decoder.layernorm")
        self.classifier = detector.weights("class_embed").linear(precise=True)
        self.regressor = detector.mlp("bbox_embed", "relu", precise=True)
        self.mask_head = _MaskHead(tensors, config, grid, size) if has_masks else None

    def encode(self, images: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        (memory,) = run_stage(self.body, images)
        projected = self.project(memory)
        scores = self.score(projected).amax(2).masked_fill(self.at_edges, -math.inf)
        return scores, (memory, projected)

    def refine(self, features: Sequence[Tensor], cells: Tensor) -> QueryHeads:
        memory, projected = features
        proposed = _moved(self.proposals[cells], self.propose(gather_rows(projected, cells)))
        boxes = _moved(proposed, self.first_deltas)
        y_first = torch.cat([boxes[..., :2].flip(2), boxes[..., 2:]], dim=2)
        angles = torch.addcmul(self.phases, y_first[..., None], self.frequencies)
        positions = self.place(angles.sin().flatten(2)).float()
        x = self.first_queries.expand(len(cells), -1, -1)
        for layer in self.layers:
            x = layer(x, positions, boxes, memory)
        x = self.norm(x)
        masks = partial(self.mask_head, memory, x) if self.mask_head else None
        return QueryHeads(self.classifier(x), _moved(boxes, self.regressor(x)), masks)


def _moved(boxes: Tensor, deltas: Tensor) -> Tensor:
    centres, sizes = boxes.chunk(2, dim=-1)
    return torch.cat([centres + deltas[..., :2] * sizes, deltas[..., 2:].exp() * sizes], dim=-1)
