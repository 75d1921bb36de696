"""The sampling in multi-scale deformable attention."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.ops.resize import Size


class PointSampler(nn.Module):
    """Weighted sums of bilinear samples, with zeros beyond the maps' edges.

    It reads a head's channels as one row of a table, where `grid_sample` would need the maps
    transposed, and gathers each channel apart. `points` counts a head's points on each level.
    """

    sides: Tensor
    first_rows: Tensor
    corners: Tensor

    def __init__(self, levels: Sequence[Size], heads: int, points: Sequence[int]) -> None:
        super().__init__()
        self.heads, self.points = heads, sum(points)
        sizes = torch.tensor(levels, device="cpu")
        level = torch.tensor([at for at, n in enumerate(points) for _ in range(n)], device="cpu")
        first_cells = sizes.prod(1).cumsum(0) - sizes.prod(1)
        first_rows = first_cells[level] * heads + torch.arange(heads, device="cpu")[:, None]
        self.register_buffer("sides", sizes[level].flip(1).T.repeat(1, heads).float())
        self.register_buffer("first_rows", first_rows.flatten().int())
        self.register_buffer("corners", self.sides.new_tensor([[0], [1]]))

    def forward(self, values: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        """[batch, queries, channels] from the levels' [batch, cells, channels] `values`.

        `places` is [batch, queries, 2, heads * points] of x and y over the image's size, and
        `weights` [batch, queries, heads * points].
        """
        batch, cells, channels = values.shape
        exact = (places * self.sides - 0.5)[:, :, :, None]
        # [batch, queries, axis, the cell before or after, heads * points]
        around = exact.floor() + self.corners
        inside = torch.minimum(around.nan_to_num().clamp_(min=0), self.sides[:, None] - 1)
        shares = (1 - (exact - around).abs_()) * (inside == around)
        columns, rows = inside.int().unbind(2)
        across, down = shares.unbind(2)

        row_starts = rows * (self.sides[0].int() * self.heads) + self.first_rows
        indices = row_starts[:, :, :, None] + (columns * self.heads)[:, :, None]
        if batch > 1:
            images = torch.arange(batch, dtype=torch.int32, device=values.device)
            indices += images.view(-1, 1, 1, 1, 1) * (cells * self.heads)
        weights = (down * weights[:, :, None])[:, :, :, None] * across[:, :, None]
        sums = _weighted_rows(
            values.reshape(-1, channels // self.heads),
            indices.reshape(-1, self.points),
            weights.reshape(-1, self.points).to(values.dtype),
        )
        return sums.view(batch, -1, 4, channels).sum(2)


def _weighted_rows(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    if table.is_cpu and not torch.compiler.is_compiling():
        return F.embedding_bag(indices, table, per_sample_weights=weights, mode="sum")
    # ONNX would make a loop of the bags.
    return (F.embedding(indices, table) * weights[..., None]).sum(1)
