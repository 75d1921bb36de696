"""Batched NMS: one program per image walks the sorted candidates in tiles and stops at the cap."""

import triton
import triton.language as tl
from torch import Tensor

from objdet.ops.candidates import Candidates

# A 64 x 64 matrix of overlaps is 16 values for each of a program's threads.
_TILE = 64


def nms(found: Candidates, iou_threshold: Tensor, limit: int, fast: bool = False) -> Tensor:
    batch, slots = found.scores.shape
    kept = found.classes.new_full((batch, min(limit, slots)), -1)
    _nms[(batch,)](
        found.scores.contiguous(), found.classes.contiguous(), found.boxes.contiguous(),
        iou_threshold, kept, slots, kept.shape[1],
        FAST=fast, TILE=_TILE, num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip
    return kept


@triton.jit
def load_boxes(boxes, classes, slots, present):
    x1 = tl.load(boxes + slots * 4, present, other=0)
    y1 = tl.load(boxes + slots * 4 + 1, present, other=0)
    x2 = tl.load(boxes + slots * 4 + 2, present, other=0)
    y2 = tl.load(boxes + slots * 4 + 3, present, other=0)
    return x1, y1, x2, y2, tl.load(classes + slots, present, other=-1).to(tl.int32)


@triton.jit
def overlaps_of(rivals, tile):
    """[rivals, tile]: the IoU of the two, and whether they share a class."""
    ax1, ay1, ax2, ay2, a_class = rivals
    bx1, by1, bx2, by2, b_class = tile
    width = tl.minimum(ax2[:, None], bx2[None, :]) - tl.maximum(ax1[:, None], bx1[None, :])
    height = tl.minimum(ay2[:, None], by2[None, :]) - tl.maximum(ay1[:, None], by1[None, :])
    shared = tl.maximum(width, 0.0) * tl.maximum(height, 0.0)
    areas = ((ax2 - ax1) * (ay2 - ay1))[:, None] + ((bx2 - bx1) * (by2 - by1))[None, :]
    return tl.div_rn(shared, areas - shared), a_class[:, None] == b_class[None, :]


@triton.jit
def _clashes(rivals, tile, threshold):
    overlaps, same_class = overlaps_of(rivals, tile)
    return (overlaps > threshold) & same_class


@triton.jit
def _unbeaten(clashes):
    return tl.max(clashes.to(tl.int32), 0) == 0


@triton.jit(do_not_specialize=["slots", "limit"])
def _nms(scores, classes, boxes, iou, kept, slots, limit, FAST: tl.constexpr, TILE: tl.constexpr):
    image = tl.program_id(0).to(tl.int64)
    scores += image * slots
    classes += image * slots
    boxes += image * slots * 4
    kept += image * limit
    threshold = tl.load(iou)
    lanes = tl.arange(0, TILE)

    start = tl.zeros([], tl.int32)
    count = tl.zeros([], tl.int32)
    while (start < slots) & (count < limit):
        here = start + lanes
        present = tl.load(scores + here, here < slots, other=float("-inf")) > float("-inf")
        tile = load_boxes(boxes, classes, here, present)

        alive = present
        earlier = start if FAST else count
        first = tl.zeros([], tl.int32)
        while first < earlier:
            rivals = first + lanes
            real = rivals < earlier
            if not FAST:
                rivals = tl.load(kept + rivals, real, other=0).to(tl.int32)
            alive &= _unbeaten(_clashes(load_boxes(boxes, classes, rivals, real), tile, threshold))
            first += TILE

        within = _clashes(tile, tile, threshold) & (lanes[:, None] < lanes[None, :])
        if FAST:
            alive &= _unbeaten(within)
        else:
            # Greedy NMS as a fixed point: each round decides one more link of every chain.
            contenders = alive
            changed = tl.full([], 1, tl.int32)
            while changed > 0:
                following = contenders & _unbeaten(within & alive[:, None])
                changed = tl.max((following != alive).to(tl.int32), 0)
                alive = following

        places = count + tl.cumsum(alive.to(tl.int32), 0) - 1
        tl.store(kept + places, here, alive & (places < limit))
        # Other threads read these slots for the next tile.
        tl.debug_barrier()
        count += tl.sum(alive.to(tl.int32), 0)
        start = tl.where(tl.min(present.to(tl.int32), 0) > 0, start + TILE, slots)
