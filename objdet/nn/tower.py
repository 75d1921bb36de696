"""Convolutions whose output is needed at only a few anchors."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.nn.layers import Conv, finish, nchw, nhwc
from objdet.ops.anchors import Grid
from objdet.ops.candidates import EMPTY, Candidates, Picks, take_rows


class Tower(nn.Module):
    """A chain of 3 x 3 convolutions, shared by all levels, that ends in `fields` per anchor."""

    def __init__(self, convs: Sequence[nn.Module], output: Conv, fields: int) -> None:
        super().__init__()
        self.convs = nn.Sequential(*convs)
        self.output = output
        self.fields = fields
        self.chain = cast(list[Conv], [*convs, output])
        for conv in self.chain:
            conv.exposed = True

    def forward(
        self, maps: Sequence[Tensor], grid: Grid, picks: Picks | Candidates, dense: bool
    ) -> Tensor:
        """[batch, slots, fields] in fp32, at the picked anchors of NHWC `maps`."""
        if dense:
            outputs = [nhwc(self.output(self.convs(nchw(level)))) for level in maps]
            return take_rows(by_anchor(outputs, self.fields), picks.rows).float()

        values = picks.scores.new_zeros(*picks.rows.shape, self.fields)
        for features, level in zip(maps, grid.levels, strict=True):
            cells = level.rows * level.columns
            local = picks.rows - level.first_anchor
            here = (local >= 0) & (local < cells * level.per_cell) & (picks.scores > EMPTY)
            image, slot = here.nonzero(as_tuple=True)
            if len(image):
                anchor = local[image, slot]
                needed, row = (image * cells + anchor // level.per_cell).unique(return_inverse=True)
                outputs_here = self._at(features, needed).unflatten(1, (-1, self.fields))
                values[image, slot] = outputs_here[row, anchor % level.per_cell].float()
        return values

    def _at(self, features: Tensor, cells: Tensor) -> Tensor:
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
            x = finish(x, None, conv.activation)
        return x


def by_anchor(maps: Sequence[Tensor], fields: int) -> Tensor:
    """Join NHWC head outputs into [batch, anchors, fields]."""
    tables = [level.reshape(level.shape[0], -1, fields) for level in maps]
    return tables[0] if len(tables) == 1 else torch.cat(tables, dim=1)
