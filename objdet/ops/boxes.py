"""Box decoding and overlap, in fp32: the area of a 256 x 256 box overflows fp16."""

import math

import torch
from torch import Tensor

from objdet.ops.anchors import Grid, anchors_at
from objdet.ops.candidates import EMPTY, Candidates, TopK, gather_rows
from objdet.specs import BoxCoder

# Detectron's cap, which lets a 16 px anchor grow to 1,000 px.
MAX_LOG_GROWTH = math.log(1000 / 16)


def decode(
    top: TopK, deltas: Tensor, references: Grid | Tensor, coder: BoxCoder, sizes: Tensor
) -> Candidates:
    """Apply [batch, slots, fields] `deltas` to `top`'s anchors, or [batch, rows, 4] boxes.

    Deltas are dx, dy, dw, dh, as in R-CNN (Girshick et al., 2014); boxes are x1, y1, x2, y2.

    `sizes` is [batch, 2], each image's width and height without padding. A slot whose box is too
    small or not finite is emptied.
    """
    if isinstance(references, Grid):
        centre, size, stride = anchors_at(references, top.indices)
    else:
        corners = gather_rows(references, top.indices)
        stride = size = corners[..., 2:] - corners[..., :2]
        centre = corners[..., :2] + 0.5 * size
    if coder.distance_bins:
        boxes = _from_distances(deltas.float(), centre, stride, coder.distance_bins)
    else:
        boxes = _from_deltas(deltas.float(), centre, size, stride, coder)

    usable = boxes.isfinite().all(-1)
    if coder.clip:
        boxes = torch.minimum(boxes.clamp(min=0), sizes.repeat(1, 2)[:, None])
    if coder.min_side is not None:
        usable = usable & (boxes[..., 2:] - boxes[..., :2] > coder.min_side).all(-1)
    scores = top.scores.masked_fill(~usable, EMPTY)
    return Candidates(scores, top.indices, top.classes, boxes.masked_fill(~usable[..., None], 0))


def _from_deltas(
    deltas: Tensor, centre: Tensor, size: Tensor, stride: Tensor, coder: BoxCoder
) -> Tensor:
    fields = zip(deltas.unbind(-1), coder.scale, coder.shift, strict=True)
    deltas = torch.stack([delta * scale + shift for delta, scale, shift in fields], dim=-1)
    offset, log_growth = deltas[..., :2], deltas[..., 2:]
    centre = centre + (offset.sigmoid() * stride if coder.centre == "cell" else offset * size)
    if coder.cap != "none":
        least = -MAX_LOG_GROWTH if coder.cap == "both" else None
        log_growth = log_growth.clamp(least, MAX_LOG_GROWTH)
    return corners_around(centre, size * log_growth.exp())


def _from_distances(values: Tensor, centre: Tensor, stride: Tensor, bins: int) -> Tensor:
    """With several bins, as in Li et al., 2020, "Generalized Focal Loss"."""
    if bins > 1:
        probabilities = values.unflatten(-1, (4, bins)).softmax(-1)
        values = (probabilities * torch.arange(bins, device=values.device)).sum(-1)
    return torch.cat([centre - values[..., :2] * stride, centre + values[..., 2:] * stride], dim=-1)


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
