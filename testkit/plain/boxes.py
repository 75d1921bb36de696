"""From a plain network's outputs to rows of detections."""

import math

import numpy as np
import torch
from pycocotools import mask as coco_mask
from torchvision.ops import batched_nms, box_iou


def anchors(rows, columns, stride, sizes_and_ratios):
    halves = torch.tensor([(s / math.sqrt(r), s * math.sqrt(r)) for s, r in sizes_and_ratios]) / 2
    centres = cell_points(rows, columns, stride)[:, None]
    return torch.cat([centres - halves, centres + halves], dim=2).flatten(0, 1)


def cell_points(rows, columns, stride, offset=0):
    return (torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1) + offset) * (
        1.0 * stride
    )


def by_anchor(x, fields):
    return x[0].permute(1, 2, 0).reshape(-1, fields)


def moved(boxes, deltas, scale=(1, 1, 1, 1)):
    size, deltas = boxes[:, 2:] - boxes[:, :2], deltas * torch.tensor(scale)
    centre = boxes[:, :2] + size * (0.5 + deltas[:, :2])
    half = size * deltas[:, 2:].clamp(max=math.log(62.5)).exp() / 2
    return torch.cat([centre - half, centre + half], dim=1)


def clipped(boxes, height, width):
    return torch.minimum(boxes.clamp(min=0), torch.tensor([width, height] * 2))


def has_area(boxes):
    return (boxes[:, 2:] > boxes[:, :2]).all(1)


def best_pairs(scores, threshold, most):
    """The scores, rows and classes of a table's best entries."""
    rows, classes = (scores > threshold).nonzero(as_tuple=True)
    order = scores[rows, classes].argsort(descending=True)[:most]
    return scores[rows, classes][order], rows[order], classes[order]


def suppress(boxes, scores, classes, nms, most):
    """The survivors and their scores, under MMDetection's `nms` settings."""
    if nms["type"] == "nms":
        kept = batched_nms(boxes, scores, classes, nms["iou_threshold"])[:most]
        return kept, scores[kept]
    survivors = []
    for label in classes.unique():
        survivors += _soft_nms(boxes, scores, (classes == label).nonzero()[:, 0].tolist(), nms)
    lowered, kept = zip(*sorted(survivors, reverse=True)[:most], strict=True)
    return torch.tensor(kept), torch.tensor(lowered)


def _soft_nms(boxes, scores, indices, nms):
    method, overlaps = nms.get("method", "linear"), box_iou(boxes, boxes).nan_to_num().numpy()
    left = {index: float(scores[index]) for index in indices}
    while left:
        best = max(left, key=left.get)
        yield left.pop(best), best
        for index in list(left):
            iou = float(overlaps[best, index])
            if method == "gaussian":
                left[index] *= math.exp(-(iou**2) / nms.get("sigma", 0.5))
            elif iou >= nms.get("iou_threshold", 0.3):
                left[index] *= 1 - iou if method == "linear" else 0
            if left[index] < nms.get("min_score", 0.001):
                del left[index]


def as_rows(boxes, scores, classes, masks=None):
    fields = zip(classes.tolist(), scores.tolist(), boxes.tolist(), strict=True)
    rows = [{"class_id": label, "score": score, "box": box} for label, score, box in fields]
    for row, mask in zip(rows, () if masks is None else masks, strict=False):
        row["mask"] = coco_mask.encode(np.asfortranarray(mask.numpy(), np.uint8))
    return rows
