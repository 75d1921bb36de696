"""Top-k selection from a head's [batch, anchors, classes] scores or logits.

`thresholds` is [classes]: an entry must exceed its class's, which NaN never does. Equal scores go
to the lower anchor, then the lower class.
"""

import torch
from torch import Tensor

from objdet.ops.candidates import EMPTY, TopK, pad_stack


def select(table: Tensor, thresholds: Tensor, k: int) -> TopK:
    """Each image's best `k` entries, by falling score."""
    found = []
    for scores in table:
        indices, scores = _anchors_above(scores, thresholds)
        if len(indices) > k:
            # Each of the k best anchors holds an entry that beats all entries of the others.
            best = scores.amax(1)
            contenders = best >= best.topk(k, sorted=False).values.min()
            indices, scores = indices[contenders], scores[contenders]
        row, column = (scores > EMPTY).nonzero(as_tuple=True)
        scores, order = scores[row, column].sort(descending=True, stable=True)
        found.append((scores[:k], indices[row[order[:k]]], column[order[:k]]))
    return _stack(found)


def select_per_class(table: Tensor, thresholds: Tensor, k: int) -> TopK:
    """Each image's best `k` entries of every class, by class and then by falling score."""
    found = []
    for scores in table:
        indices, scores = _anchors_above(scores, thresholds)
        present = (scores > EMPTY).any(0).nonzero()[:, 0]
        scores, order = scores.T[present].sort(dim=1, descending=True, stable=True)
        column, rank = (scores[:, :k] > EMPTY).nonzero(as_tuple=True)
        found.append((scores[column, rank], indices[order[column, rank]], present[column]))
    return _stack(found)


def _anchors_above(scores: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    """The anchors that may have an entry to select, and their fp32 scores, `EMPTY` if too low."""
    # Written so that an anchor with a NaN stays, for the sake of its other classes.
    indices = (~(scores.amax(1).float() <= thresholds.min())).nonzero()[:, 0]
    scores = scores.index_select(0, indices).float()
    return indices, scores.where(scores > thresholds, EMPTY)


def _stack(found: list[tuple[Tensor, Tensor, Tensor]]) -> TopK:
    scores, indices, classes = zip(*found, strict=True)
    return TopK(pad_stack(scores, EMPTY), pad_stack(indices, 0), pad_stack(classes, 0))


def no_threshold(like: Tensor) -> Tensor:
    """For one class, a threshold that every finite score passes, made on the device."""
    return torch.full((1,), EMPTY, dtype=torch.float32, device=like.device)
