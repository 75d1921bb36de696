"""The Swin Transformer (Liu et al., 2021): attention within windows, shifted in every other block.

Maps are NHWC inside it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.jit import is_tracing  # type: ignore[attr-defined]  # Public, but not in `__all__`.
from torch.nn import functional as F

from objdet import specs
from objdet.nn.backbones.base import Backbone
from objdet.nn.layers import Conv, Layer, LayerNorm, Linear, nchw, nhwc

# Added to the logits of cells that only a shift brought together.
_APART = -100.0
_PIECE_VALUES = 400_000


class Windows(NamedTuple):
    """How maps are cut into windows. Rolling and cutting are then one copy, as is their undoing.

    `cells` has the cells of the padded maps, window by window, and `places` each unpadded cell's
    place among those. With a shift, `penalties` has one [windows, 1, queries, keys] tensor.
    """

    cells: Tensor
    places: Tensor
    penalties: list[Tensor]

    @classmethod
    def of(cls, x: Tensor, side: int, shift: int) -> "Windows":
        batch, height, width, _ = x.shape
        down, across = _covering(height, side), _covering(width, side)
        rows, columns = down * side, across * side
        numbers = torch.arange(batch * rows * columns, device=x.device)

        def cut(maps: Tensor) -> Tensor:
            return maps.reshape(batch, down, side, across, side).transpose(2, 3).flatten()

        cells = numbers.view(batch, rows, columns)
        places = numbers.view(batch, down, across, side, side).transpose(2, 3).reshape(cells.shape)
        penalties = []
        if shift:
            cells, places = (
                cells.roll((-shift, -shift), (1, 2)),
                places.roll((shift, shift), (1, 2)),
            )
            # Within a window, cells are neighbours unless just one of them was rolled round.
            below, right = (torch.arange(n, device=x.device) >= n - shift for n in (rows, columns))
            pieces = cut((2 * below.long()[:, None] + right.long()).expand_as(cells))
            pieces = pieces.view(-1, 1, side * side)
            penalties.append((pieces[..., None] != pieces[..., None, :]).to(x.dtype) * _APART)
        return cls(cut(cells), places[:, :height, :width].flatten(), penalties)


def _covering(length: int, side: int) -> int:
    return (length + side - 1) // side


def _padded(x: Tensor, multiple: int) -> Tensor:
    below, right = (_covering(length, multiple) * multiple - length for length in x.shape[1:3])
    return F.pad(x, (0, 0, 0, right, 0, below))


class PositionBias(Layer):
    """[heads, queries, keys] logits. The original has a row for each offset between the two."""

    def __init__(self, heads: int, side: int) -> None:
        super().__init__(heads, side * side, side * side, bias=False)
        self.side, self.original_shape = side, ((2 * side - 1) ** 2, heads)

    def from_original(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        steps = torch.arange(self.side)
        cells = (steps[:, None] * (2 * self.side - 1) + steps).flatten()
        return weight[cells[:, None] - cells + len(weight) // 2].permute(2, 0, 1), bias


class Block(nn.Module):
    def __init__(self, spec: specs.Swin, stage: int) -> None:
        super().__init__()
        width, self.heads = spec.channels << stage, spec.heads[stage]
        self.side, self.scale = spec.window, spec.scale
        self.norm1, self.norm2 = _norm(spec, width), _norm(spec, width)
        self.qkv, self.output = Linear(width, 3 * width), Linear(width, width)
        self.positions = PositionBias(self.heads, spec.window)
        hidden = int(spec.mlp_ratio * width)
        self.fc1, self.fc2 = Linear(width, hidden, spec.activation), Linear(hidden, width)

    def forward(self, x: Tensor, windows: Windows) -> Tensor:
        # The padding is not masked: its zeros attend, and are attended to.
        tokens = _padded(self.norm1(x), self.side).flatten(0, 2).index_select(0, windows.cells)
        tokens = tokens.view(-1, self.side * self.side, x.shape[3])
        attended = _in_pieces(self._attend, tokens, *windows.penalties).flatten(0, 1)
        cells = self.output(attended.index_select(0, windows.places)).add_(x.flatten(0, 2))
        return _in_pieces(self._feed_forward, cells).view_as(x)

    def _attend(self, tokens: Tensor, *penalties: Tensor) -> Tensor:
        qkv, bias = self.qkv(tokens), self.positions.weight[None]
        if qkv.is_cpu:  # There, such small products are faster in fp32 than in bf16.
            qkv, bias = qkv.float(), bias.float()
        q, k, v = torch.unflatten(qkv, 2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(q, k, v, sum(penalties, bias), scale=self.scale)
        return attended.transpose(1, 2).reshape(tokens.shape).to(tokens.dtype)

    def _feed_forward(self, cells: Tensor) -> Tensor:
        output: Tensor = self.fc2(self.fc1(self.norm2(cells))).add_(cells)
        return output


def _in_pieces(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """On a CPU, a few rows at a time, so that what `function` makes of them stays in the cache."""
    is_traced = is_tracing() or torch.compiler.is_compiling()
    if is_traced or not tensors[0].is_cpu or (count := tensors[0].numel() // _PIECE_VALUES) < 2:
        return function(*tensors)
    return torch.cat(list(map(function, *(tensor.chunk(count) for tensor in tensors))))


def _norm(spec: specs.Swin, width: int, wanted: bool = True) -> nn.Module:
    return LayerNorm(width, spec.eps, precise=False) if wanted else nn.Identity()


class PatchMerging(nn.Module):
    """Makes one cell of each 2 x 2, with twice the channels."""

    def __init__(self, spec: specs.Swin, inputs: int) -> None:
        super().__init__()
        self.norm = _norm(spec, 4 * inputs, spec.patch_norm)
        self.reduction = Linear(4 * inputs, 2 * inputs)

    def forward(self, x: Tensor) -> Tensor:
        x = _padded(x, 2)
        patches = x.view(x.shape[0], x.shape[1] // 2, 2, x.shape[2] // 2, 2, x.shape[3])
        output: Tensor = self.reduction(self.norm(patches.permute(0, 1, 3, 5, 2, 4).flatten(3)))
        return output


class SwinStage(nn.Module):
    def __init__(self, spec: specs.Swin, stage: int) -> None:
        super().__init__()
        self.side, self.shifts = spec.window, (0, spec.window // 2)[: spec.blocks[stage]]
        self.merging = PatchMerging(spec, spec.channels << stage - 1) if stage else nn.Identity()
        self.blocks = nn.ModuleList(Block(spec, stage) for _ in range(spec.blocks[stage]))

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.merging(x)
        windows = [Windows.of(output, self.side, shift) for shift in self.shifts]
        for index, block in enumerate(self.blocks):
            output = block(output, windows[index % 2])
        return output


class Swin(Backbone):
    def __init__(self, spec: specs.Swin, first_stage: int) -> None:
        widths = [spec.channels << stage for stage in range(4)]
        super().__init__(widths, [spec.patch << stage for stage in range(4)], first_stage)
        self.stem = Conv(3, spec.channels, spec.patch, stride=spec.patch, padding=0)
        self.stem_norm = _norm(spec, spec.channels, spec.patch_norm)
        self.stages = nn.ModuleList(SwinStage(spec, stage) for stage in range(4))
        self.norms = nn.ModuleList(_norm(spec, width) for width in self.channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.stem_norm(nhwc(self.stem(nchw(_padded(nhwc(images), self.stem.stride)))))
        outputs = self.run_stages(x, self.stages)
        return [nchw(norm(output)) for norm, output in zip(self.norms, outputs, strict=True)]
