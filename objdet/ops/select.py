"""Top-k selection from a head's [batch, rows, classes] scores or logits.

Only entries above `floor`, in a class that is `allowed`, are picked; NaN never is. Equal scores go
to the lower row, then the lower class.
"""

import torch
from torch import Tensor

from objdet.ops.candidates import EMPTY, Picks, pad_stack


def select(table: Tensor, floor: Tensor, k: int, allowed: Tensor | None = None) -> Picks:
    """Each image's best `k` entries, by falling score."""
    found = []
    for scores in table:
        rows, scores, best = _rows_above(scores, floor, allowed)
        if len(rows) > k:
            # Each of the k best rows holds an entry that beats all entries of the other rows.
            contenders = best >= best.topk(k, sorted=False).values.min()
            rows, scores = rows[contenders], scores[contenders]
        row, column = (scores > floor).nonzero(as_tuple=True)
        scores, order = scores[row, column].sort(descending=True, stable=True)
        found.append((scores[:k], rows[row[order[:k]]], column[order[:k]]))
    return _stack(found)


def select_per_class(table: Tensor, floor: Tensor, k: int, allowed: Tensor | None = None) -> Picks:
    """Each image's best `k` entries of every class, by class and then by falling score."""
    found = []
    for scores in table:
        rows, scores, _ = _rows_above(scores, floor, allowed)
        present = (scores > floor).any(0).nonzero()[:, 0]
        scores, order = scores.T[present].sort(dim=1, descending=True, stable=True)
        column, rank = (scores[:, :k] > floor).nonzero(as_tuple=True)
        found.append((scores[column, rank], rows[order[column, rank]], present[column]))
    return _stack(found)


def _rows_above(
    scores: Tensor, floor: Tensor, allowed: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows with an entry to pick: their numbers, their fp32 entries and the best of those."""
    if allowed is not None and not allowed.all():
        scores = scores.masked_fill(~allowed, EMPTY)
    best = scores.amax(1)
    if best.isnan().any():
        scores = scores.masked_fill(scores.isnan(), EMPTY)
        best = scores.amax(1)
    rows = (best.float() > floor).nonzero()[:, 0]
    return rows, scores.index_select(0, rows).float(), best.index_select(0, rows).float()


def _stack(found: list[tuple[Tensor, Tensor, Tensor]]) -> Picks:
    scores, rows, classes = zip(*found, strict=True)
    return Picks(pad_stack(scores, EMPTY), pad_stack(rows, 0), pad_stack(classes, 0))


def no_floor(like: Tensor) -> Tensor:
    """A floor that every finite score passes, made on the device."""
    return torch.full((), EMPTY, dtype=torch.float32, device=like.device)
