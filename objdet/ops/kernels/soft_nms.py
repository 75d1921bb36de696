"""Batched soft NMS: one program per image keeps a box a round, and lowers its rivals' scores."""

import triton
import triton.language as tl
from torch import Tensor

from objdet.ops.candidates import Candidates
from objdet.ops.kernels.nms import load_boxes, overlaps_of
from objdet.specs import SoftNms

_TILE = 1024


def soft_nms(
    found: Candidates, least: Tensor, iou_threshold: Tensor, spec: SoftNms, limit: int
) -> tuple[Tensor, Tensor]:
    batch, slots = found.scores.shape
    # Sorted, so that a round can stop at the first empty slot.
    scores, order = found.scores.contiguous().sort(dim=1, descending=True, stable=True)
    kept = order.new_full((batch, min(limit, slots)), -1)
    kept_scores = scores.new_zeros(kept.shape)
    _soft_nms[(batch,)](
        scores, order, (scores > 0).sum(1), found.classes.contiguous(), found.boxes.contiguous(),
        least.contiguous(), iou_threshold, kept, kept_scores, slots, kept.shape[1], spec.sigma,
        METHOD=spec.method, TILE=_TILE, num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip
    return kept, kept_scores


@triton.jit(do_not_specialize=["slots", "limit"])
def _soft_nms(
    scores, order, counts, classes, boxes, least, iou, kept, kept_scores, slots, limit, sigma,
    METHOD: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    scores += image * slots
    order += image * slots
    classes += image * slots
    least += image * slots
    boxes += image * slots * 4
    threshold = tl.load(iou)
    filled = tl.load(counts + image).to(tl.int32)

    best = tl.load(scores)
    winner = tl.load(order).to(tl.int32)
    count = tl.zeros([], tl.int32)
    while (best > 0) & (count < limit):
        tl.store(kept + image * limit + count, winner)
        tl.store(kept_scores + image * limit + count, best)
        count += 1
        taken = winner
        alone = tl.arange(0, 1)
        box = load_boxes(boxes, classes, taken + alone, alone == 0)

        best = tl.zeros([], tl.float32)
        start = tl.zeros([], tl.int32)
        while start < filled:
            here = start + tl.arange(0, TILE)
            present = here < filled
            rivals = tl.load(order + here, present, other=0).to(tl.int32)
            overlaps, same_class = overlaps_of(box, load_boxes(boxes, classes, rivals, present))
            overlaps = tl.where(overlaps > 0, overlaps, 0.0)  # Two empty boxes give NaN.
            if METHOD == "gaussian":
                weights = tl.exp(tl.div_rn(overlaps * overlaps, -sigma))
            elif METHOD == "linear":
                weights = tl.where(overlaps >= threshold, 1 - overlaps, 1.0)
            else:
                weights = tl.where(overlaps >= threshold, 0.0, 1.0)
            lowered = tl.load(scores + here, present, other=0)
            lowered *= tl.reshape(tl.where(same_class, weights, 1.0), [TILE])
            stays = (lowered >= tl.load(least + rivals, present, other=0)) & (rivals != taken)
            lowered = tl.where(stays, lowered, 0.0)
            # Several threads may hold a slot, and all must have read it first.
            tl.debug_barrier()
            tl.store(scores + here, lowered, present)

            # Equal scores go to the lower slot, as in the twin.
            top = tl.max(lowered, 0)
            first = tl.min(tl.where(lowered == top, rivals, slots), 0)
            winner = tl.where((top > best) | ((top == best) & (first < winner)), first, winner)
            best = tl.maximum(best, top)
            start += TILE
        tl.debug_barrier()
