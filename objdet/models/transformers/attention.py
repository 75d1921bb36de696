"""The attention blocks of the rewritten networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from objdet.models.transformers.tensors import Tensors, Weights
from objdet.nn.deformable import PointSampler
from objdet.nn.transformer import Attend
from objdet.ops.resize import Size


class SelfAttention(nn.Module):
    """Positions join the queries and keys, and not the values."""

    def __init__(self, tensors: Tensors, heads: int) -> None:
        super().__init__()
        self.attend = Attend(heads)
        self.query_key = Weights.joined(*map(tensors.weights, ("q_proj", "k_proj"))).linear()
        self.value = tensors.weights("v_proj").linear()
        self.output = tensors.weights("o_proj").linear()

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        queries, keys = self.query_key(x + positions).chunk(2, dim=-1)
        output: Tensor = self.output(self.attend(queries, keys, self.value(x)))
        return output


class DeformableAttention(nn.Module):
    """Each head averages the maps at a few points around its query's box (Zhu et al., 2021).

    `points` counts those on each level, and `reach` scales their offsets. Some families have no
    projection before and after.
    """

    def __init__(
        self, tensors: Tensors, levels: Sequence[Size], heads: int, points: list[int], reach: float
    ) -> None:
        super().__init__()
        self.heads = heads
        offsets = tensors.weights("sampling_offsets")
        gains = offsets.bias.new_tensor([reach / n for n in points for _ in range(n)] * heads)
        across, down = (offsets.outputs(slice(axis, None, 2)).scaled(gains) for axis in (0, 1))
        logits = tensors.weights("attention_weights")
        self.points = Weights.joined(across, down, logits).linear(precise=True)
        self.sample = PointSampler(levels, heads, points)
        self.value, self.output = (
            tensors.weights(name).linear() if tensors.has(name) else nn.Identity()
            for name in ("value_proj", "output_proj")
        )

    def forward(self, queries: Tensor, boxes: Tensor, memory: Tensor) -> Tensor:
        offsets, logits = self.points(queries).unflatten(2, (3, -1)).split([2, 1], dim=2)
        places = torch.addcmul(boxes[..., :2, None], offsets, boxes[..., 2:, None])
        weights = logits.unflatten(3, (self.heads, -1)).softmax(-1).flatten(2)
        output: Tensor = self.output(self.sample(self.value(memory), places, weights))
        return output
