"""A head's values for each anchor, which may be computed at only the few that are selected."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.nn.layers import Conv, nchw, nhwc
from objdet.ops.activations import add_and_activate
from objdet.ops.anchors import Grid
from objdet.ops.candidates import EMPTY, Candidates, TopK, gather_rows


class PerAnchor(Protocol):
    """Some fields for every anchor, such as four box deltas."""

    def dense(self) -> Tensor:
        """[batch, anchors, fields]."""

    def at(self, top: TopK | Candidates, static: bool) -> Tensor:
        """[batch, slots, fields] in fp32. With `static`, no shape depends on the data."""


class Computed(NamedTuple):
    table: Tensor

    def dense(self) -> Tensor:
        return self.table

    def at(self, top: TopK | Candidates, static: bool) -> Tensor:
        return gather_rows(self.table, top.indices).float()


class Deferred(NamedTuple):
    """A tower's output on NHWC `maps`, of which nothing has been computed yet."""

    tower: "Tower"
    maps: Sequence[Tensor]
    grid: Grid

    def dense(self) -> Tensor:
        return by_anchor([self.tower(level) for level in self.maps], self.tower.fields)

    def at(self, top: TopK | Candidates, static: bool) -> Tensor:
        if static:
            return Computed(self.dense()).at(top, static)
        fields = self.tower.fields
        values = top.scores.new_zeros(*top.indices.shape, fields)
        for features, level in zip(self.maps, self.grid.levels, strict=True):
            cells = level.rows * level.columns
            local = top.indices - level.first_anchor
            here = (local >= 0) & (local < cells * level.per_cell) & (top.scores > EMPTY)
            image, slot = here.nonzero(as_tuple=True)
            if len(image):
                anchor = local[image, slot]
                needed, row = (image * cells + anchor // level.per_cell).unique(return_inverse=True)
                outputs = self.tower.at_cells(features, needed).unflatten(1, (-1, fields))
                values[image, slot] = outputs[row, anchor % level.per_cell].float()
        return values


class Tower(nn.Module):
    """A chain of 3 x 3 convolutions, shared by all levels, that ends in `fields` per anchor."""

    def __init__(self, convs: Sequence[nn.Module], output: Conv, fields: int) -> None:
        super().__init__()
        self.convs = nn.Sequential(*convs)
        self.output = output
        self.fields = fields
        self.chain = cast(list[Conv], [*convs, output])
        for conv in self.chain:
            conv.fusable = False

    def forward(self, features: Tensor) -> Tensor:
        return nhwc(self.output(self.convs(nchw(features))))

    def defer(self, maps: Sequence[Tensor], grid: Grid) -> Deferred:
        return Deferred(self, maps, grid)

    def at_cells(self, features: Tensor, cells: Tensor) -> Tensor:
        """The chain's output at flat `cells`, computing only what lies in their receptive field."""
        _, height, width, channels = features.shape
        step = torch.arange(-1, 2, device=cells.device)
        plan = []
        for _ in self.chain:
            rows = (cells // width % height)[:, None, None] + step[:, None]
            columns = (cells % width)[:, None, None] + step
            inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
            neighbours = cells[:, None, None] + step[:, None] * width + step
            cells, place = neighbours[inside].unique(return_inverse=True)
            # Taps outside the map read the zero row that is appended below.
            plan.append(torch.full_like(neighbours, len(cells)).masked_scatter_(inside, place))

        x = features.reshape(-1, channels).index_select(0, cells)
        for conv, taps in zip(self.chain, reversed(plan), strict=True):
            x = F.pad(x.to(conv.weight.dtype), (0, 0, 0, 1))
            patches = x.index_select(0, taps.flatten()).view(len(taps), -1)
            x = F.linear(patches, nhwc(conv.weight).flatten(1), conv.bias)
            x = add_and_activate(x, None, conv.activation)
        return x


def by_anchor(maps: Sequence[Tensor], fields: int) -> Tensor:
    """Join NHWC head outputs into [batch, anchors, fields]."""
    tables = [level.reshape(level.shape[0], -1, fields) for level in maps]
    return tables[0] if len(tables) == 1 else torch.cat(tables, dim=1)
