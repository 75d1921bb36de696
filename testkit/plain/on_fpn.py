"""The R-CNNs and RetinaNet, without the names and settings that each origin gives them."""

import torch
from torch.nn import functional as F
from torchvision.ops import batched_nms, roi_align

from testkit.plain import boxes as plain

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


def resnet(unit, x, depth, base):
    """`unit` is a convolution and its norm, given its stage, block and name, input and shape."""
    x, maps = F.max_pool2d(unit(None, x, base, 7, 2).relu(), 3, 2, 1), []
    for stage, blocks in enumerate(BLOCKS[depth]):
        for block in range(blocks):
            width, stride = base << stage, 2 if stage and not block else 1
            shapes = [(width, 3, stride), (width, 3, 1)]
            if depth == 50:
                shapes = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y = x
            for n, shape in enumerate(shapes, 1):
                y = unit((stage, block, n), y.relu(), *shape)
            if y.shape != x.shape:
                x = unit((stage, block, 0), x, y.shape[1], 1, stride)
            x = (x + y).relu()
        maps.append(x)
    return maps


def pyramid(lateral, output, stages):
    sums = [lateral(n, x) for n, x in enumerate(stages)]
    for n in reversed(range(len(sums) - 1)):
        sums[n] = sums[n] + F.interpolate(sums[n + 1], sums[n].shape[2:])
    return [output(n, x) for n, x in enumerate(sums)]


def dense_candidates(logits, deltas, shapes, stride, threshold, most):
    """One level's boxes, scores and classes. `shapes` are its anchors' sizes and ratios."""
    table = plain.by_anchor(logits, logits.shape[1] // len(shapes)).sigmoid()
    scores, rows, classes = plain.best_pairs(table, threshold, most)
    anchors = plain.anchors(*logits.shape[2:], stride, shapes)[rows]
    return plain.moved(anchors, plain.by_anchor(deltas, 4)[rows]), scores, classes


def proposals(tensors, keys, levels, strides, size, count):
    """From an RPN with anchors of 8 strides, which keeps `count` of each level and of all."""
    found = []
    for level, (x, stride) in enumerate(zip(levels, strides, strict=True)):
        x = tensors.conv(keys[0], x, x.shape[1], 3).relu()
        outputs = tensors.conv(keys[1], x, 3, 1), tensors.conv(keys[2], x, 12, 1, spread=0.2)
        shapes = [(8 * stride, ratio) for ratio in (0.5, 1, 2)]
        boxes, scores, classes = dense_candidates(*outputs, shapes, stride, 0, count)
        found.append((plain.clipped(boxes, *size), scores, classes + level))
    boxes, *others = map(torch.cat, zip(*found, strict=True))
    boxes, scores, groups = (x[plain.has_area(boxes)] for x in (boxes, *others))
    return boxes[batched_nms(boxes, scores, groups, 0.7)[:count]]


def pool(levels, strides, boxes, side):
    sizes = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt()
    chosen = (sizes / 56 + 1e-6).log2().floor().clamp(0, 3).long().tolist()
    return torch.cat(
        [
            roi_align(levels[n], [box[None]], side, 1 / strides[n], 0, aligned=True)
            for n, box in zip(chosen, boxes, strict=True)
        ]
    )


def final_boxes(regions, scores, deltas, scale, size, nms):
    """`scores` has a background's, and `deltas` is [regions, classes or 1, 4]."""
    scores, rows, classes = plain.best_pairs(scores[:, :-1], 0.05, None)
    own = deltas[rows, classes % deltas.shape[1]]
    boxes = plain.clipped(plain.moved(regions[rows], own, scale), *size)
    kept, scores = plain.suppress(boxes, scores, classes, nms, 100)
    return boxes[kept], scores, classes[kept]


def pasted(grids, boxes, height, width):
    for grid, (x1, y1, x2, y2) in zip(grids, boxes, strict=True):
        xs, ys = (
            (torch.arange(width) + 0.5 - x1) / (x2 - x1),
            (torch.arange(height) + 0.5 - y1) / (y2 - y1),
        )
        places = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=2) * 2 - 1
        yield F.grid_sample(grid[None, None], places[None], align_corners=False)[0, 0] >= 0.5
