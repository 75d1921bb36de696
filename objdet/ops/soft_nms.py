"""Soft NMS (Bodla et al., 2017, "Improving Object Detection With One Line of Code").

Each round keeps the best candidate of any class, so the survivors come by falling score, and the
rounds can stop at the cap. Here an empty slot scores 0.
"""

import torch
from torch import Tensor

from objdet.ops.boxes import pairwise_iou
from objdet.ops.candidates import Candidates, gather_rows
from objdet.specs import SoftNms


def soft_nms(
    found: Candidates, least: Tensor, iou_threshold: Tensor, spec: SoftNms, limit: int
) -> tuple[Tensor, Tensor]:
    """The first `limit` survivors' slots, padded with -1, and their lowered scores.

    `least` has the score below which each slot is dropped.
    """
    slots: list[Tensor] = []
    scores: list[Tensor] = []
    while not slots or (len(slots) < limit and found.scores.any()):
        best, slot = found.scores.max(1, keepdim=True)
        slots.append(slot.masked_fill(best == 0, -1))
        scores.append(best)
        found = found._replace(scores=lowered_scores(found, slot, least, iou_threshold, spec))
    return torch.cat(slots, dim=1), torch.cat(scores, dim=1)


def lowered_scores(
    found: Candidates, kept: Tensor, least: Tensor, iou_threshold: Tensor, spec: SoftNms
) -> Tensor:
    """The scores that remain once each image's slot in the [batch, 1] `kept` is taken out."""
    overlaps = pairwise_iou(gather_rows(found.boxes, kept), found.boxes)[:, 0].nan_to_num(0)
    if spec.method == "gaussian":
        weights = (overlaps * overlaps / -spec.sigma).exp()
    else:
        weights = 1 - overlaps if spec.method == "linear" else torch.zeros_like(overlaps)
        weights = weights.where(overlaps >= iou_threshold, 1)
    scores = found.scores * weights.where(found.classes == found.classes.gather(1, kept), 1)
    return scores.where(scores >= least, 0).scatter(1, kept, 0.0)
