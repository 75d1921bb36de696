"""Greedy NMS and YOLACT's Fast NMS."""

import torch
from torch import Tensor

from objdet.ops.boxes import pairwise_iou
from objdet.ops.candidates import EMPTY, Candidates, pad_stack

# Boxes compared at once: their overlaps stay in the cache, and most runs end in the first tile.
_TILE = 256


def nms(found: Candidates, iou_threshold: Tensor, limit: int, fast: bool = False) -> Tensor:
    """The slots of the first `limit` survivors among sorted candidates, padded with -1.

    A box goes when a better one of its class overlaps it by more than `iou_threshold`. In greedy
    NMS only surviving boxes count as rivals; with `fast`, removed ones do too.
    """
    images = zip(found.boxes, found.classes, (found.scores > EMPTY).sum(1).tolist(), strict=True)
    kept = [
        _survivors(boxes[:count], classes[:count], iou_threshold, limit, fast)
        for boxes, classes, count in images
    ]
    return pad_stack(kept, -1)


def clashes(boxes: Tensor, classes: Tensor, rivals: Tensor, slots: Tensor, iou: Tensor) -> Tensor:
    """Whether each of `rivals` would remove each of `slots`."""
    same_class = classes[rivals, None] == classes[slots]
    return (pairwise_iou(boxes[rivals], boxes[slots]) > iou) & same_class


def _survivors(boxes: Tensor, classes: Tensor, iou: Tensor, limit: int, fast: bool) -> Tensor:
    slots = torch.arange(len(boxes), device=boxes.device)
    kept = slots[:0]
    for start in range(0, len(boxes), _TILE):
        tile = slots[start : start + _TILE]
        if fast:
            rivals = slots[: start + _TILE]
            tile = tile[~clashes(boxes, classes, rivals, tile, iou).triu_(1 - start).any(0)]
        else:
            if len(kept):
                tile = tile[~clashes(boxes, classes, kept, tile, iou).any(0)]
            tile = tile[_settle(clashes(boxes, classes, tile, tile, iou).triu_(1))]
        kept = torch.cat([kept, tile])
        if len(kept) >= limit:
            break
    return kept[:limit]


def _settle(removes: Tensor) -> Tensor:
    """Greedy NMS as a fixed point: each round decides at least one more link of every chain."""
    alive = removes.new_ones(len(removes))
    while not torch.equal(alive, following := ~removes[alive].any(0)):
        alive = following
    return alive
