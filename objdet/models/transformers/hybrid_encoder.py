"""The neck of RT-DETR and D-FINE: attention on the coarsest map, then a path down and one up."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.models.transformers.attention import SelfAttention
from objdet.models.transformers.rewrite import Config, Twin, counting
from objdet.models.transformers.tensors import ACTIVATION_NAMES, Tensors, Weights
from objdet.nn.layers import Conv, nchw, nhwc
from objdet.ops.resize import Size


def _folded(tensors: Tensors, config: Config) -> Weights:
    return tensors.folded("conv", "norm", config["batch_norm_eps"])


class _Attention(nn.Module):
    """One transformer layer over a map's cells."""

    positions: Tensor

    def __init__(self, tensors: Tensors, config: Config, grid: Size) -> None:
        super().__init__()
        self.attention = SelfAttention(tensors / "self_attn", config["encoder_attention_heads"])
        self.mlp = tensors.mlp("mlp", ACTIVATION_NAMES[config["encoder_activation_function"]])
        self.norm1, self.norm2 = (
            tensors.norm(f"{name}_layer_norm", config["layer_norm_eps"])
            for name in ("self_attn", "final")
        )
        count = config["encoder_hidden_dim"] // 4
        frequencies = config["positional_encoding_temperature"] ** (-counting(count) / count)
        angles = torch.cartesian_prod(*map(counting, grid))[..., None] * frequencies
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 2).flatten(1))

    def forward(self, maps: Tensor) -> Tensor:
        x = nhwc(maps).flatten(1, 2).float()
        x = self.norm1(x + self.attention(x, self.positions))
        x = self.norm2(x + self.mlp(x))
        return nchw(x.unflatten(1, maps.shape[2:]))


class _JoiningConv(nn.Module):
    """A 1 x 1 convolution and SiLU over two maps side by side, which are never copied together.

    The first may be half the size, and is then enlarged after its share of the work. With a
    `projection`, the second has yet to pass through that.
    """

    def __init__(self, weights: Weights, projection: Weights | None) -> None:
        super().__init__()
        first, second = weights.weight.chunk(2, dim=1)
        self.first = Weights(first, torch.zeros_like(weights.bias)).conv()
        own = Weights(second, weights.bias)
        self.second = (own.after(projection) if projection else own).conv("silu")

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        partial = self.first(first)
        if partial.shape[2] != second.shape[2]:
            partial = F.interpolate(partial, scale_factor=2.0)
        output: Tensor = self.second(second, partial)
        return output


def _rep_conv(tensors: Tensors, config: Config) -> Conv:
    """RepVGG's 3 x 3 and 1 x 1 branches as one convolution (Ding et al., 2021)."""
    wide, narrow = (_folded(tensors / f"conv{n}", config) for n in "12")
    return Weights(wide.weight + F.pad(narrow.weight, (1,) * 4), wide.bias + narrow.bias).conv(
        "silu"
    )


class _CspBlock(Twin):
    """Two branches and their sum. One that `joins` takes two maps, as `_JoiningConv` does."""

    twin_of = "CSPRepLayer"

    def __init__(
        self, tensors: Tensors, config: Config, projection: Weights | None, joins: bool = True
    ) -> None:
        super().__init__()
        self.deep, self.shallow = (
            _JoiningConv(weights, projection) if joins else weights.conv("silu")
            for weights in (_folded(tensors / f"conv{n}", config) for n in "12")
        )
        self.chain = nn.Sequential(*(_rep_conv(rep, config) for rep in tensors.each("bottlenecks")))
        if tensors.has("conv3"):
            self.last: nn.Module = _folded(tensors / "conv3", config).conv("silu")
        else:
            self.last = nn.Identity()

    def forward(self, *maps: Tensor) -> Tensor:
        output: Tensor = self.last(self.chain(self.deep(*maps)).add_(self.shallow(*maps)))
        return output


class _ElanBlock(nn.Module):
    """GELAN's block (Wang et al., 2024), which D-FINE has in place of `_CspBlock`."""

    def __init__(self, tensors: Tensors, config: Config, projection: Weights | None) -> None:
        super().__init__()
        first, width = _folded(tensors / "conv1", config), config["encoder_hidden_dim"]
        self.halves = nn.ModuleList(
            _JoiningConv(first.outputs(half), projection)
            for half in (slice(width), slice(width, None))
        )
        self.chain = nn.ModuleList(
            nn.Sequential(
                _CspBlock(tensors / f"csp_rep{n}", config, None, joins=False),
                _folded(tensors / f"conv{n + 1}", config).conv("silu"),
            )
            for n in (1, 2)
        )
        self.last = _folded(tensors / "conv4", config).conv("silu")

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        maps = [half(first, second) for half in self.halves]
        for link in self.chain:
            maps.append(link(maps[-1]))
        output: Tensor = self.last(torch.cat(maps, dim=1))
        return output


class HybridEncoder(nn.Module):
    """Takes the backbone's maps, so it includes the projection of each."""

    def __init__(self, model: Tensors, config: Config, levels: Sequence[Size]) -> None:
        super().__init__()
        tensors, is_dfine = model / "encoder", config["model_type"] == "d_fine"
        block = _ElanBlock if is_dfine else _CspBlock
        *finer, coarsest = (part.folded(0, 1) for part in model.each("encoder_input_proj"))
        self.top = nn.Sequential(
            coarsest.conv(),
            *(_Attention(layer, config, levels[-1]) for layer in tensors.each("aifi.0.layers")),
        )
        self.laterals = nn.ModuleList(
            _folded(lateral, config).conv("none" if is_dfine else "silu")
            for lateral in tensors.each("lateral_convs")
        )
        self.projections, self.down = nn.ModuleList(), nn.ModuleList()
        for part, projection in zip(tensors.each("fpn_blocks"), reversed(finer), strict=True):
            # Nothing else reads a projection, so it joins the block's weights if that is less work.
            width, inputs = projection.weight.shape[:2]
            outputs = len(part["conv1.conv.weight"]) * (1 if is_dfine else 2)
            folds = inputs * outputs <= width * (inputs + outputs)
            self.projections.append(nn.Identity() if folds else projection.conv())
            self.down.append(block(part, config, projection if folds else None))
        self.halvings = nn.ModuleList(
            nn.Sequential(
                _folded(part / "conv1", config).conv(),
                _folded(part / "conv2", config).conv(stride=2, depthwise=True),
            )
            if is_dfine
            else _folded(part, config).conv("silu", stride=2)
            for part in tensors.each("downsample_convs")
        )
        self.up = nn.ModuleList(block(part, config, None) for part in tensors.each("pan_blocks"))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        x, laterals = self.top(maps.pop()), []
        for lateral, project, block in zip(self.laterals, self.projections, self.down, strict=True):
            laterals.append(lateral(x))
            x = block(laterals[-1], project(maps.pop()))
        outputs = [x]
        for halve, block in zip(self.halvings, self.up, strict=True):
            outputs.append(block(halve(outputs[-1]), laterals.pop()))
        return outputs
