"""Padded batches of candidates. An empty slot has the score `EMPTY` and harmless other fields."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

EMPTY = float("-inf")


class Picks(NamedTuple):
    """Entries of a [batch, rows, classes] score table. Every field is [batch, slots]."""

    scores: Tensor
    rows: Tensor
    classes: Tensor

    @staticmethod
    def join(levels: Sequence["Picks"], first_rows: Sequence[int]) -> "Picks":
        """Put several tables' picks side by side, numbering their rows from `first_rows`."""
        shifted = [
            picks._replace(rows=picks.rows + first)
            for picks, first in zip(levels, first_rows, strict=True)
        ]
        return Picks(*(torch.cat(field, dim=1) for field in zip(*shifted, strict=True)))


class Candidates(NamedTuple):
    """Picks with their boxes: [batch, slots, 4] of x1, y1, x2, y2 in fp32."""

    scores: Tensor
    rows: Tensor
    classes: Tensor
    boxes: Tensor

    def take(self, slots: Tensor) -> "Candidates":
        """Rearrange by [batch, n] slot numbers, where -1 gives an empty slot."""
        empty, slots = slots < 0, slots.clamp(min=0)
        return Candidates(
            self.scores.gather(1, slots).masked_fill(empty, EMPTY),
            self.rows.gather(1, slots),
            self.classes.gather(1, slots),
            take_rows(self.boxes, slots),
        )


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """From [batch, rows, fields], the [batch, n] `rows` of each image."""
    return table.gather(1, rows[..., None].expand(-1, -1, table.shape[-1]))


def pad_stack(images: Sequence[Tensor], fill: float) -> Tensor:
    """Stack vectors of unequal length. One slot at least, so that no later step sees none."""
    padded = images[0].new_full((len(images), max(1, *map(len, images))), fill)
    for row, values in zip(padded, images, strict=True):
        row[: len(values)] = values
    return padded
