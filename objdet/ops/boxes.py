"""Box decoding and overlap, in fp32: the area of a 256 x 256 box overflows fp16."""

import math

import torch
from torch import Tensor

from objdet.ops.anchors import Grid, anchors_at
from objdet.ops.candidates import EMPTY, Candidates, Picks, take_rows
from objdet.specs import BoxCoder

MAX_LOG_GROWTH = math.log(1000 / 16)


def decode(
    picks: Picks, deltas: Tensor, references: Grid | Tensor, coder: BoxCoder, sizes: Tensor
) -> Candidates:
    """Apply [batch, slots, 4] `deltas` to the anchors, or the [batch, rows, 4] boxes, picked.

    `sizes` is [batch, 2], each image's width and height without padding. A slot whose box is too
    small or not finite is emptied.
    """
    fields = zip(deltas.float().unbind(-1), coder.scale, coder.shift, strict=True)
    deltas = torch.stack([delta * scale + shift for delta, scale, shift in fields], dim=-1)
    move, growth = deltas[..., :2], deltas[..., 2:]
    if isinstance(references, Grid):
        centre, size, stride = anchors_at(references, picks.rows)
    else:
        corners = take_rows(references, picks.rows)
        stride = size = corners[..., 2:] - corners[..., :2]
        centre = corners[..., :2] + 0.5 * size

    centre = centre + (move.sigmoid() * stride if coder.centre == "cell" else move * size)
    if coder.cap != "none":
        growth = growth.clamp(-MAX_LOG_GROWTH if coder.cap == "both" else None, MAX_LOG_GROWTH)
    boxes = corners_around(centre, size * growth.exp())

    usable = boxes.isfinite().all(-1)
    if coder.clip:
        boxes = torch.minimum(boxes.clamp(min=0), sizes.repeat(1, 2)[:, None])
    if coder.min_side is not None:
        usable = usable & (boxes[..., 2:] - boxes[..., :2] > coder.min_side).all(-1)
    scores = picks.scores.masked_fill(~usable, EMPTY)
    return Candidates(scores, picks.rows, picks.classes, boxes.masked_fill(~usable[..., None], 0))


def corners_around(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - 0.5 * size, centre + 0.5 * size], dim=-1)


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """[..., n, m] from [..., n, 4] and [..., m, 4]. Empty pairs give NaN, which exceeds nothing."""
    ax1, ay1, ax2, ay2 = first.movedim(-1, 0).contiguous()[..., None].unbind()
    bx1, by1, bx2, by2 = second.movedim(-1, 0).contiguous()[..., None, :].unbind()
    width = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    height = torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    shared = width.mul_(height)
    return shared.div_(((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1)).sub_(shared))
