"""The YOLOs of `yolo_models.py`, run layer by layer with no shortcut, to compare objdet with."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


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
