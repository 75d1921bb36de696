"""The YOLOs of `yolo_models.py`, run layer by layer with no shortcut, to compare objdet with."""

import math
from typing import NamedTuple

import numpy as np
import torch
from pycocotools import mask as coco_mask
from torch import nn
from torch.nn import functional as F
from torchvision.ops import batched_nms

from objdet.ops.resize import resize
from objdet.specs import Preprocess


class RawOutputs(NamedTuple):
    """All but `prototypes` have an NCHW map for each level."""

    distances: list
    logits: list
    coefficients: list | None
    prototypes: torch.Tensor | None


def raw_outputs(model, images, prefix=""):
    """`images` are NCHW, from 0 to 1. The prefix `one2one_` picks YOLO26's other head."""
    *layers, head = model.model
    maps = [images]
    for layer in layers:
        if isinstance(layer.f, list):
            maps.append(torch.cat([maps[1:][source] for source in layer.f], 1))
        else:
            maps.append(_run(layer, maps[layer.f]))
    levels = [maps[1:][source] for source in head.f]

    def branches(name):
        return [_run(*pair) for pair in zip(getattr(head, prefix + name), levels, strict=True)]

    if not hasattr(head, "proto"):
        return RawOutputs(branches("cv2"), branches("cv3"), None, None)
    proto, x = head.proto, levels[0]
    if hasattr(proto, "feat_fuse"):
        for refiner, level in zip(proto.feat_refine, levels[1:], strict=True):
            x = x + F.interpolate(_run(refiner, level), x.shape[2:])
        x = _run(proto.feat_fuse, x)
    prototypes = _run([proto.cv1, proto.upsample, proto.cv2, proto.cv3], x)
    return RawOutputs(branches("cv2"), branches("cv3"), branches("cv4"), prototypes)


def _run(module, x):
    if isinstance(module, list | nn.Sequential):
        for child in module:
            x = _run(child, x)
        return x
    match type(module).__name__:
        case "Conv" | "DWConv":
            return _run(list(module.children()), x)
        case "Bottleneck":
            return x + _run([module.cv1, module.cv2], x)
        case "C3k2":
            maps = list(_run(module.cv1, x).chunk(2, 1))
            for child in module.m:
                maps.append(_run(child, maps[-1]))
            return _run(module.cv2, torch.cat(maps, 1))
        case "C3k":
            paths = _run([module.cv1, module.m], x), _run(module.cv2, x)
            return _run(module.cv3, torch.cat(paths, 1))
        case "C2PSA":
            first, second = _run(module.cv1, x).chunk(2, 1)
            return _run(module.cv2, torch.cat([first, _run(module.m, second)], 1))
        case "PSABlock":
            x = x + _attention(module.attn, x)
            return x + _run(module.ffn, x)
        case "SPPF":
            maps = [_run(module.cv1, x)]
            for _ in range(3):
                maps.append(module.m(maps[-1]))
            return _run(module.cv2, torch.cat(maps, 1)) + x * getattr(module, "add", False)
    return module(x)


def _attention(module, x):
    by_head = _run(module.qkv, x).flatten(2).unflatten(1, (module.num_heads, -1))
    queries, keys, values = by_head.split([module.key_dim, module.key_dim, module.head_dim], 2)
    weights = (torch.einsum("bhcq,bhck->bhqk", queries, keys) * module.scale).softmax(-1)
    attended = torch.einsum("bhqk,bhck->bhcq", weights, values)
    return _run(module.proj, attended.reshape(x.shape) + _run(module.pe, values.reshape(x.shape)))


@torch.no_grad()
def plain_detections(model, pixels, side, min_score=0.25, prefix="", validation=False):
    """Ultralytics' steps, from an RGB array to rows as `Agreement` takes them, with no cap."""
    photo = pixels.shape[:2]
    rounded = math.ceil if validation else round
    size = [max(1, min(side, rounded(n * (side / max(photo))))) for n in photo]
    spare = [32 * math.ceil(n / 32 + 0.5 * validation) - n for n in size]
    top, left = spare[0] // 2, spare[1] // 2
    padding = left, spare[1] - left, top, spare[0] - top
    resized = resize(torch.tensor(pixels), tuple(size), Preprocess(size=None, filter="opencv"))
    image = F.pad(resized.permute(2, 0, 1)[None], padding, value=114) / 255
    raw = raw_outputs(model, image, prefix)

    boxes = torch.cat([_boxes(level[0], image.shape[2]) for level in raw.distances])
    scores = _by_cell(raw.logits).sigmoid()
    if not (prefix or validation):
        scores = scores.where(scores == scores.amax(1, keepdim=True), 0)
    cells, classes = (scores > min_score).nonzero().T
    boxes, scores = boxes[cells], scores[cells, classes]
    kept = batched_nms(boxes, scores, classes, 1.0 if prefix else 0.7).tolist()
    limits = torch.tensor(photo[::-1] * 2)
    boxes = (boxes - torch.tensor([left, top] * 2)) * limits / torch.tensor(size[::-1] * 2)
    boxes = boxes.clamp(min=0).minimum(limits)

    rows = []
    for n in kept:
        row = {"class_id": classes[n].item(), "score": scores[n].item(), "box": boxes[n].tolist()}
        if raw.prototypes is not None:
            weights = _by_cell(raw.coefficients)[cells[n]]
            logits = torch.einsum("c,chw->hw", weights, raw.prototypes[0])
            if not (mask := plain_mask(logits, row["box"], photo, padding)).any():
                continue
            row["mask"] = coco_mask.encode(np.asfortranarray(mask, np.uint8))
        rows.append(row)
    return rows


def plain_mask(logits, box, photo, padding):
    """`logits` are at a quarter of the input's size. `padding` is left, right, top and bottom."""
    zoom = next(k for k in (1, 2, 4) if all(side * k % 4 == 0 for side in padding))
    logits = F.interpolate(logits[None, None], scale_factor=zoom, mode="bilinear")
    shown = F.pad(logits, [-side * zoom // 4 for side in padding])
    mask = F.interpolate(shown, photo, mode="bilinear")[0, 0].numpy() > 0
    y, x = np.ogrid[: photo[0], : photo[1]]
    return mask & (box[0] <= x) & (x < box[2]) & (box[1] <= y) & (y < box[3])


def _by_cell(maps):
    return torch.cat([level[0].flatten(1).T for level in maps])


def _boxes(level, input_height):
    distances = level.unflatten(0, (4, -1))
    if (bins := distances.shape[1]) > 1:
        distances = distances.softmax(1) * torch.arange(bins)[:, None, None]
    left, top, right, bottom = distances.sum(1)
    rows, columns = left.shape
    y, x = torch.arange(rows)[:, None] + 0.5, torch.arange(columns) + 0.5
    corners = torch.stack([x - left, y - top, x + right, y + bottom], -1)
    return corners.flatten(0, 1) * (input_height / rows)
