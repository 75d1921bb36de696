"""Padded batches of candidates. An empty slot has the score `EMPTY` and harmless other fields."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

EMPTY = float("-inf")


class TopK(NamedTuple):
    """Entries of a [batch, anchors, classes] score table. Every field is [batch, slots].

    `indices` number the anchors, or whatever else the table has a row for.
    """

    scores: Tensor
    indices: Tensor
    classes: Tensor

    @staticmethod
    def join(levels: Sequence["TopK"], first_indices: Sequence[int]) -> "TopK":
        """Put tables' entries side by side, numbering their anchors from `first_indices`."""
        if len(levels) == 1:
            return levels[0]
        shifted = [
            top._replace(indices=top.indices + first)
            for top, first in zip(levels, first_indices, strict=True)
        ]
        return TopK(*(torch.cat(field, dim=1) for field in zip(*shifted, strict=True)))


class Candidates(NamedTuple):
    """Selected entries with their boxes: [batch, slots, 4] of x1, y1, x2, y2 in fp32."""

    scores: Tensor
    indices: Tensor
    classes: Tensor
    boxes: Tensor

    def take(self, slots: Tensor) -> "Candidates":
        """Rearrange by [batch, n] slot numbers, where -1 gives an empty slot."""
        empty, slots = slots < 0, slots.clamp(min=0)
        return Candidates(
            self.scores.gather(1, slots).masked_fill(empty, EMPTY),
            self.indices.gather(1, slots),
            self.classes.gather(1, slots),
            gather_rows(self.boxes, slots),
        )


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """From [batch, rows, fields], each image's rows at the [batch, n] `indices`."""
    return table.gather(1, indices[..., None].expand(-1, -1, table.shape[-1]))


def pad_stack(images: Sequence[Tensor], fill: float) -> Tensor:
    """Stack vectors of unequal length. One slot at least, so that no later step sees none."""
    if len(images) == 1 and len(images[0]):
        return images[0][None]
    padded = images[0].new_full((len(images), max(1, *map(len, images))), fill)
    for row, values in zip(padded, images, strict=True):
        row[: len(values)] = values
    return padded
