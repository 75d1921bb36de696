"""Anchors from their indices. They are counted by level, row, column and place in the cell."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from objdet.specs import Anchors

# A small grid belongs to a fast model, for which looking anchors up is worth a table.
_MOST_TABULATED = 35_000


class Level(NamedTuple):
    first_anchor: int
    first_shape: int
    per_cell: int
    rows: int
    columns: int
    stride_x: float
    stride_y: float


class Grid(NamedTuple):
    """The anchors of one input size. `shapes` is [n, 2]: each level's widths and heights."""

    levels: tuple[Level, ...]
    shapes: Tensor
    offset: float

    @property
    def first_anchors(self) -> list[int]:
        return [level.first_anchor for level in self.levels]

    @property
    def total(self) -> int:
        last = self.levels[-1]
        return last.first_anchor + last.rows * last.columns * last.per_cell


class AnchorGrid(nn.Module):
    shapes: Tensor

    def __init__(self, spec: Anchors) -> None:
        super().__init__()
        self.spec = spec
        cells = [spec.cell(level) for level in range(len(spec.strides))]
        self.per_cell = [len(cell) for cell in cells]
        shapes = torch.tensor([shape for cell in cells for shape in cell], dtype=torch.float32)
        self.register_buffer("shapes", shapes, persistent=False)

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> Grid:
        """The grid under the `maps` of `images`, all NHWC."""
        height, width = images.shape[1:3]
        levels = []
        first_anchor = first_shape = 0
        for level, stride, per_cell in zip(maps, self.spec.strides, self.per_cell, strict=True):
            rows, columns = level.shape[1:3]
            strides = stride, stride
            if self.spec.spacing == "exact":
                strides = width / columns, height / rows
            elif self.spec.spacing == "floor":
                strides = width // columns, height // rows
            levels.append(Level(first_anchor, first_shape, per_cell, rows, columns, *strides))
            first_anchor = first_anchor + rows * columns * per_cell
            first_shape += per_cell
        return Grid(tuple(levels), self.shapes, self.spec.offset)


def anchors_at(grid: Grid, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The centre, size and stride of the anchors at `indices`, each [..., 2] of x and y."""
    is_eager = indices.is_cpu and not torch.compiler.is_compiling()
    if is_eager and grid.total <= _MOST_TABULATED:
        centres, sizes, strides = _table_of(grid)[indices].unbind(-2)
        return centres, sizes, strides
    return _compute_anchors(grid, indices)


@lru_cache(maxsize=32)
def _table_of(grid: Grid) -> Tensor:
    return torch.stack(_compute_anchors(grid, torch.arange(grid.total, device="cpu")), dim=1)


def _compute_anchors(grid: Grid, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    fields = None
    for level in grid.levels:
        local = indices - level.first_anchor
        cell = local // level.per_cell
        row = cell // level.columns
        own = torch.stack(
            [
                (cell - row * level.columns).float(),
                row.float(),
                torch.full_like(cell, level.stride_x, dtype=torch.float32),
                torch.full_like(cell, level.stride_y, dtype=torch.float32),
                (local % level.per_cell + level.first_shape).float(),
            ],
            dim=-1,
        )
        fields = own if fields is None else torch.where(local[..., None] >= 0, own, fields)
    assert fields is not None
    strides = fields[..., 2:4]
    return (fields[..., :2] + grid.offset) * strides, grid.shapes[fields[..., 4].long()], strides
