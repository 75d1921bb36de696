"""DETR's post-norm transformer. Positions join queries and keys in every layer, never values."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.nn.layers import Layer, LayerNorm, Linear


class Attend(nn.Module):
    """Multi-head attention. Each tensor is [batch, tokens, width], and so is the result.

    A runtime may set `fused` to a faster way, which gives None for inputs that it does not suit.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.fused: Callable[[Tensor, Tensor, Tensor], Tensor | None] | None = None

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)) for part in (queries, keys, values))
        if self.fused and (attended := self.fused(q, k, v)) is not None:
            return attended.flatten(2)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if q.requires_grad and q.is_cpu:
            # There, PyTorch's backward pass is twice as fast in fp32 as in bf16.
            with torch.autocast("cpu", enabled=False):
                attended = F.scaled_dot_product_attention(q.float(), k.float(), v.float())
        else:
            attended = F.scaled_dot_product_attention(q, k, v)
        return attended.transpose(1, 2).flatten(2)


class Norm(Layer):
    """A LayerNorm that, unless it is `precise`, runs in the precision of the layers around it."""

    def __init__(self, width: int, eps: float, precise: bool) -> None:
        super().__init__(width, precise=precise)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        return F.layer_norm(x, self.original_shape, self.weight, self.bias, self.eps)


class Attention(nn.Module):
    def __init__(self, spec: specs.Detr) -> None:
        super().__init__()
        self.attend = Attend(spec.heads)
        self.query, self.key, self.value, self.output = (
            Linear(spec.width, spec.width) for _ in range(4)
        )
        self.norm = LayerNorm(spec.width)

    def forward(self, x: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attended = self.attend(self.query(queries), self.key(keys), self.value(values))
        normalised: Tensor = self.norm(x + self.output(attended))
        return normalised


class Block(nn.Module):
    """An encoder layer or, with `cross`, a decoder layer."""

    def __init__(self, spec: specs.Detr, cross: bool) -> None:
        super().__init__()
        self.attention = Attention(spec)
        self.cross = Attention(spec) if cross else None
        self.fc1 = Linear(spec.width, spec.hidden, "relu")
        self.fc2 = Linear(spec.hidden, spec.width)
        self.norm = LayerNorm(spec.width)

    def forward(self, x: Tensor, positions: Tensor, *memory: Tensor) -> Tensor:
        """`memory` is the encoder's output as keys and as values."""
        placed = x + positions
        x = self.attention(x, placed, placed, x)
        if self.cross is not None:
            x = self.cross(x, x + positions, *memory)
        normalised: Tensor = self.norm(x + self.fc2(self.fc1(x)))
        return normalised


def sine_positions(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """[1, rows * columns, width]: half of the channels encode the row, half the column."""

    def count(size: int) -> Tensor:
        return torch.arange(size, dtype=torch.float32, device=device)

    def encode(size: int) -> Tensor:
        place = count(size) + 1
        angles = place[:, None] / (place[-1] + 1e-6) * (2 * math.pi)
        angles = angles / 10000 ** (count(width // 4) / (width // 4))
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)

    down = encode(rows)[:, None].expand(-1, columns, -1)
    across = encode(columns)[None].expand(rows, -1, -1)
    return torch.cat([down, across], dim=-1).reshape(1, -1, width)
