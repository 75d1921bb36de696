"""A head's values for each anchor, which may be computed at only the few that are selected."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.nn.layers import Conv, nchw, nhwc
from objdet.ops.activations import add_and_activate
from objdet.ops.anchors import Grid
from objdet.ops.candidates import EMPTY, Candidates, TopK, gather_rows

Indices = NDArray[np.int64]
_FEWEST_ROWS = 16
_AROUND = np.arange(9) != 4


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
    """Each level's tower on its NHWC map, of which nothing has been computed yet."""

    towers: Sequence[Any]
    maps: Sequence[Tensor]
    grid: Grid

    def dense(self) -> Tensor:
        outputs = [tower(level) for tower, level in zip(self.towers, self.maps, strict=True)]
        return by_anchor(outputs, self.towers[0].fields)

    def at(self, top: TopK | Candidates, static: bool) -> Tensor:
        if static:
            return Computed(self.dense()).at(top, static)
        # The bookkeeping is on few numbers, where NumPy is several times faster than torch.
        filled = np.flatnonzero((top.scores > EMPTY).cpu().numpy())
        images, anchors = filled // top.scores.shape[1], top.indices.cpu().numpy().ravel()[filled]
        fields = self.towers[0].fields
        values = top.scores.new_zeros(top.scores.numel(), fields)
        for tower, features, level in zip(self.towers, self.maps, self.grid.levels, strict=True):
            count = level.rows * level.columns
            cells, places = np.divmod(anchors - level.first_anchor, level.per_cell)
            (here,) = ((cells >= 0) & (cells < count)).nonzero()
            if len(here):
                needed, rows = np.unique(images[here] * count + cells[here], return_inverse=True)
                outputs = tower.at_cells(features, needed).view(-1, fields)
                chosen = _on(values, rows * level.per_cell + places[here])
                values[_on(values, filled[here])] = outputs.index_select(0, chosen).float()
        return values.view(*top.scores.shape, fields)


class Tower(nn.Module):
    """A chain of 1 x 1 and 3 x 3 convolutions that keep the size, ending in `fields` per anchor."""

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
        """For a tower that all levels share."""
        return Deferred([self] * len(maps), maps, grid)

    def at_cells(self, features: Tensor, cells: Indices) -> Tensor:
        """The output at flat `cells`, computing only what lies in their receptive field.

        It may have more rows than there are cells.
        """
        _, height, width, channels = features.shape
        plan: list[tuple[Indices, Indices] | None] = []
        for conv in reversed(self.chain):
            if conv.weight.shape[2] == 1:
                plan.append(None)
                continue
            taps, outside = _neighbours(_in_steps(cells), height, width)
            # The first convolution reads the map itself, and later ones a list of cells.
            if conv is not self.chain[0]:
                cells, taps = np.unique(taps, return_inverse=True)
            plan.append((taps, outside))

        x = features.reshape(-1, channels)
        if plan[-1] is None:
            x = x.index_select(0, _on(x, _in_steps(cells)))
        for conv, step in zip(self.chain, reversed(plan), strict=True):
            if step is not None:
                taps, outside = step
                x = x.index_select(0, _on(x, taps))
                if len(outside):
                    x.index_fill_(0, _on(x, outside), 0)
            weight = nhwc(conv.weight).flatten(1)
            x = F.linear(x.view(-1, weight.shape[1]).to(weight.dtype), weight, conv.bias)
            x = add_and_activate(x, None, conv.activation)
        return x


def _neighbours(cells: Indices, height: int, width: int) -> tuple[Indices, Indices]:
    """The nine cells around each, in a row, and which of those are outside the map.

    One that is outside is given as the cell itself.
    """
    steps = _steps_to_neighbours(height, width)[cells % (height * width)]
    return (cells[:, None] + steps).ravel(), np.flatnonzero((steps == 0) & _AROUND)


@lru_cache(maxsize=64)
def _steps_to_neighbours(height: int, width: int) -> NDArray[np.int32]:
    """[cells, 9], with 0 for a neighbour that is outside the map."""
    shifts = np.arange(-1, 2, dtype=np.int32)
    rows, columns = np.arange(height)[:, None] + shifts, np.arange(width)[:, None] + shifts
    down, across = (rows >= 0) & (rows < height), (columns >= 0) & (columns < width)
    inside = down.repeat(3, axis=1)[:, None] & np.tile(across, 3)
    steps = (shifts[:, None] * width + shifts).ravel()
    return np.where(inside.reshape(-1, 9), steps, 0).astype(np.int32)


def _in_steps(cells: Indices) -> Indices:
    """With the last repeated up to a round count, since oneDNN compiles for each count it sees."""
    step = max(_FEWEST_ROWS, 1 << max(0, len(cells).bit_length() - 3))
    return np.concatenate([cells, cells[-1:].repeat(-len(cells) % step)])


def _on(like: Tensor, indices: Indices) -> Tensor:
    return torch.from_numpy(indices).to(like.device)


def by_anchor(maps: Sequence[Tensor], fields: int) -> Tensor:
    """Join NHWC head outputs into [batch, anchors, fields]."""
    tables = [level.reshape(level.shape[0], -1, fields) for level in maps]
    return tables[0] if len(tables) == 1 else torch.cat(tables, dim=1)
