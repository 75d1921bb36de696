"""Overlaps that carry a gradient."""

import torch
from torch import Tensor

_LEAST_AREA = torch.finfo(torch.float32).eps


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """The area shared by [..., 4] boxes, which broadcast."""
    low = torch.maximum(first[..., :2], second[..., :2])
    sides = (torch.minimum(first[..., 2:], second[..., 2:]) - low).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """Rezatofighi et al., 2019: IoU, less the share of the enclosing box that neither covers."""
    shared = intersection(first, second)
    union = area(first) + area(second) - shared
    low = torch.minimum(first[..., :2], second[..., :2])
    hull = area(torch.cat([low, torch.maximum(first[..., 2:], second[..., 2:])], dim=-1))
    return shared / union.clamp(min=_LEAST_AREA) - (hull - union) / hull.clamp(min=_LEAST_AREA)
