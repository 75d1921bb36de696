"""What the losses of the families with anchors share."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from objdet.nn.heads import PerAnchor
from objdet.ops.anchors import Grid, anchors_at
from objdet.ops.boxes import corners_around
from objdet.ops.candidates import EMPTY, TopK, pad_stack
from objdet.specs import BoxCoder
from objdet.training.losses.encoding import encode
from objdet.training.losses.matching import BACKGROUND, Positives

_NEGATIVES_PER_POSITIVE = 3


@lru_cache(maxsize=8)
def anchor_boxes(grid: Grid) -> Tensor:
    """[anchors, 4] of x1, y1, x2, y2."""
    last = grid.levels[-1]
    count = last.first_anchor + last.rows * last.columns * last.per_cell
    centres, sizes, _ = anchors_at(grid, torch.arange(count, device=grid.shapes.device))
    return corners_around(centres, sizes)


def as_selection(positives: Positives, batch: int) -> TopK:
    """The positives in padded slots, as inference selects anchors."""
    counts = positives.images.bincount(minlength=batch).tolist()
    indices = pad_stack(positives.indices.split(counts), -1)
    scores = torch.where(indices < 0, EMPTY, 0.0)
    return TopK(scores, indices.clamp(min=0), torch.zeros_like(indices))


def values_at(values: PerAnchor, positives: Positives, batch: int) -> Tensor:
    """[positives, fields] in fp32. On a CPU, a tower runs only where they depend on it."""
    top = as_selection(positives, batch)
    return values.at(top, static=not top.scores.is_cpu)[top.scores > EMPTY]


def delta_errors(
    deltas: PerAnchor, grid: Grid, coder: BoxCoder, positives: Positives, batch: int
) -> Tensor:
    wanted = encode(positives.boxes, anchor_boxes(grid)[positives.indices], coder)
    return values_at(deltas, positives, batch) - wanted


def huber_sum(errors: Tensor) -> Tensor:
    return F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum")


@torch.no_grad()
def hardest_negatives(logits: Tensor, assigned: Tensor) -> Tensor:
    """Marks each image's background anchors that look least like it, three for each positive."""
    negative = assigned == BACKGROUND
    costs = (logits.logsumexp(-1) - logits[..., -1]).masked_fill_(~negative, -1)
    counts = torch.minimum(_NEGATIVES_PER_POSITIVE * (assigned >= 0).sum(1), negative.sum(1))
    mined = torch.zeros_like(negative)
    for marks, row, count in zip(mined, costs, counts.tolist(), strict=True):
        marks[row.topk(count, sorted=False).indices] = True
    return mined


def mined_cross_entropy(logits: Tensor, assigned: Tensor, positives: Positives) -> Tensor:
    """Summed over the positives and the hardest negatives. The background is the last logit."""
    logits = logits.float()
    used = hardest_negatives(logits, assigned) | (assigned >= 0)
    labels = positives.labels(assigned, logits.shape[-1] - 1)
    return F.cross_entropy(logits[used], labels[used], reduction="sum")
