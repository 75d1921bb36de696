"""Top-k selection from a head's [batch, anchors, classes] scores or logits.

`thresholds` is [classes]: an entry must exceed its class's, which NaN never does. Equal scores go
to the lower anchor, then the lower class.
"""

import numpy as np
import torch
from torch import Tensor

from objdet.ops.candidates import EMPTY, TopK, pad_stack

_SIGN_BIT = 0x8000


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


def best_classes(table: Tensor, thresholds: Tensor, k: int) -> TopK:
    """The best `k` anchors, each under its likeliest class if that passes its own threshold."""
    found = []
    for scores in table:
        indices = _rows_above(scores, float(thresholds.min()))
        scores, classes = scores.index_select(0, indices).float().max(1)
        scores = scores.where(scores > thresholds[classes], EMPTY)
        scores, order = scores.sort(descending=True, stable=True)
        found.append((scores[:k], indices[order[:k]], classes[order[:k]]))
    return _stack(found)


def _anchors_above(scores: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    """The anchors that may have an entry to select, and their fp32 scores, `EMPTY` if too low."""
    indices = _rows_above(scores, float(thresholds.min()))
    scores = scores.index_select(0, indices).float()
    return indices, scores.where(scores > thresholds, EMPTY)


def _rows_above(scores: Tensor, threshold: float) -> Tensor:
    """In order, the rows with an entry above `threshold`, and perhaps a few others."""
    if not scores.is_cpu:
        # Written so that a row with a NaN stays, for the sake of its other entries.
        return (~(scores.amax(1).float() <= threshold)).nonzero()[:, 0]
    # Few entries pass, and NumPy finds them several times sooner than torch takes each maximum.
    if scores.dtype == torch.bfloat16:
        # NumPy lacks the type. Its bits, the top half of a float's, rise with the magnitude.
        bits = scores.detach().view(torch.int16).numpy()
        bound = int(np.float32(threshold).view(np.uint32)) >> 16
        passes = bits > bound if bound < _SIGN_BIT else bits.view(np.uint16) <= bound
    else:
        passes = scores.detach().float().numpy() > threshold
    if np.count_nonzero(passes) > len(passes):
        has_entry = passes.any(1)
    else:
        has_entry = np.zeros(len(passes), bool)
        has_entry[np.flatnonzero(passes) // passes.shape[1]] = True
    return torch.from_numpy(np.flatnonzero(has_entry))


def _stack(found: list[tuple[Tensor, Tensor, Tensor]]) -> TopK:
    scores, indices, classes = zip(*found, strict=True)
    return TopK(pad_stack(scores, EMPTY), pad_stack(indices, 0), pad_stack(classes, 0))


def no_threshold(like: Tensor) -> Tensor:
    """For one class, a threshold that every finite score passes, made on the device."""
    return torch.full((1,), EMPTY, dtype=torch.float32, device=like.device)
