"""Seeded targets, and anchors without a network."""

import math

import torch

from objdet.ops.anchors import AnchorGrid
from objdet.training.losses import Target


def random_target(count, width, height, classes=3, seed=0):
    """Boxes of at least 8 pixels, each filled by its mask."""
    generator = torch.Generator().manual_seed(seed)
    size = torch.tensor([width, height])
    low = torch.rand(count, 2, generator=generator) * size / 2
    boxes = torch.cat([low, low + 8 + torch.rand(count, 2, generator=generator) * size / 3], dim=1)
    masks = torch.zeros(count, height, width, dtype=torch.bool)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes.round().int().tolist(), strict=True):
        mask[y1:y2, x1:x2] = True
    labels = torch.randint(classes, (count,), generator=generator)
    return Target(boxes, labels, torch.zeros(count, dtype=torch.bool), masks)


def grid_of(spec, height, width):
    anchors = spec.network.anchor_spec
    maps = [
        torch.empty(0, math.ceil(height / stride), math.ceil(width / stride), 0)
        for stride in anchors.strides
    ]
    return AnchorGrid(anchors)(torch.empty(0, height, width, 3), maps)


def by_level(table, grid):
    return list(table.tensor_split(grid.first_anchors[1:], dim=1))
