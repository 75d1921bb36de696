"""Tiny seeded YOLOs, as the `best.pt` files that Ultralytics would leave.

With 16 bins a model has YOLO11's blocks and head, and with 1 it has YOLO26's.
"""

import copy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torch import nn

from objdet.checkpoints.resolve import resolve
from objdet.detector import Detector
from objdet.runtime.target import Target
from testkit import plain_yolo
from testkit.reference import calibrate
from testkit.reference.yolo_file import named, save_pickled
from testkit.seeded_models import LABELS, PHOTOS

SIDE = 128
_WIDTH = 16
_PROTOTYPES = 8
_FIRING_SHARE = 0.06


def tiny_yolo_file(folder, masks=True, bins=16):
    """Write `best.pt` into `folder`. It finds dozens of `LABELS` in each of the `PHOTOS`."""
    return save_pickled(tiny_yolo_entries(masks, bins), Path(folder) / "best.pt")


def tiny_yolo_entries(masks=True, bins=16):
    """What that file holds, to be changed and given to `save_pickled`."""
    model = copy.deepcopy(_seeded_model(masks, bins))
    return {"model": model, "ema": None, "epoch": -1, "train_args": {"imgsz": SIDE}}


@cache
def tiny_yolo_parts(masks=True, bins=16):
    with TemporaryDirectory() as folder:
        return resolve(tiny_yolo_file(folder, masks, bins))


def tiny_yolo(masks=True, bins=16, device="cpu", precision="fp32", backend="torch"):
    return Detector(tiny_yolo_parts(masks, bins), Target(device, precision, backend))


def block(kind, home="modules.block", **members):
    """A module that is pickled as Ultralytics' class `kind`, with these children and settings."""
    module = named(f"ultralytics.nn.{home}.{kind}")()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def _conv(inputs=_WIDTH, outputs=_WIDTH, kernel=1, stride=1, groups=1, linear=False):
    return block(
        "DWConv" if groups > 1 else "Conv",
        "modules.conv",
        conv=nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        bn=nn.BatchNorm2d(outputs, eps=1e-3),
        act=nn.Identity() if linear else nn.SiLU(),
    )


def _bottleneck(width):
    return block("Bottleneck", cv1=_conv(width, width, 3), cv2=_conv(width, width, 3), add=True)


def _c3k(width):
    inner = nn.Sequential(_bottleneck(width))
    first, bypass, merge = _conv(width, width), _conv(width, width), _conv(2 * width, width)
    return block("C3k", cv1=first, cv2=bypass, cv3=merge, m=inner)


def _c3k2(inputs, make_child=_bottleneck):
    half = _WIDTH // 2
    return block(
        "C3k2", cv1=_conv(inputs), cv2=_conv(3 * half), m=nn.ModuleList([make_child(half)])
    )


def _c2psa():
    attention = block(
        "Attention",
        qkv=_conv(outputs=2 * _WIDTH, linear=True),
        proj=_conv(linear=True),
        pe=_conv(kernel=3, groups=_WIDTH, linear=True),
        num_heads=2,
        head_dim=_WIDTH // 2,
        key_dim=_WIDTH // 4,
        scale=(_WIDTH // 4) ** -0.5,
    )
    ffn = nn.Sequential(_conv(), _conv(linear=True))
    inner = nn.Sequential(block("PSABlock", attn=attention, ffn=ffn, add=True))
    return block("C2PSA", cv1=_conv(outputs=2 * _WIDTH), cv2=_conv(2 * _WIDTH), m=inner)


def _branches(outputs, depthwise=False):
    def first():
        if depthwise:
            return nn.Sequential(_conv(kernel=3, groups=_WIDTH), _conv())
        return _conv(kernel=3)

    return nn.ModuleList(
        nn.Sequential(first(), first(), nn.Conv2d(_WIDTH, outputs, 1)) for _ in range(3)
    )


def _head(masks, bins):
    is_26 = bins == 1
    members = {"nc": len(LABELS), "reg_max": bins, "stride": torch.tensor([8.0, 16.0, 32.0])}
    for prefix in ["", "one2one_"][: 1 + is_26]:
        members[f"{prefix}cv2"] = _branches(4 * bins)
        members[f"{prefix}cv3"] = _branches(len(LABELS), depthwise=True)
        if masks:
            members[f"{prefix}cv4"] = _branches(_PROTOTYPES)
    if not masks:
        return block("Detect", "modules.head", **members)
    proto = block(
        "Proto26" if is_26 else "Proto",
        cv1=_conv(kernel=3),
        upsample=nn.ConvTranspose2d(_WIDTH, _WIDTH, 2, 2),
        cv2=_conv(kernel=3),
        cv3=_conv(outputs=_PROTOTYPES),
    )
    if is_26:
        proto.feat_refine, proto.feat_fuse = nn.ModuleList([_conv(), _conv()]), _conv(kernel=3)
    kind = "Segment26" if is_26 else "Segment"
    return block(kind, "modules.head", **members, proto=proto, nm=_PROTOTYPES)


def _model(masks, bins):
    def concat():
        return block("Concat", "modules.conv", d=1)

    def halving(inputs=_WIDTH):
        return _conv(inputs, kernel=3, stride=2)

    pools = block("SPPF", cv1=_conv(), cv2=_conv(4 * _WIDTH), m=nn.MaxPool2d(5, 1, 2))
    if bins == 1:
        pools.n, pools.add = 3, True
    layers = [
        *((-1, halving(inputs)) for inputs in (3, _WIDTH, _WIDTH)),
        (-1, _c3k2(_WIDTH)),  # 3, at stride 8
        (-1, halving()),  # 4, at stride 16
        (-1, halving()),
        (-1, pools),
        (-1, _c2psa()),  # 7, at stride 32
        (-1, nn.Upsample(scale_factor=2, mode="nearest")),
        ([-1, 4], concat()),
        (-1, _c3k2(2 * _WIDTH, _c3k)),  # 10, at stride 16
        (-1, nn.Upsample(scale_factor=2, mode="nearest")),
        ([-1, 3], concat()),
        (-1, _c3k2(2 * _WIDTH)),  # 13, at stride 8
        ([13, 10, 7], _head(masks, bins)),
    ]
    for sources, layer in layers:
        layer.f = sources
    return block(
        "SegmentationModel" if masks else "DetectionModel",
        "tasks",
        model=nn.Sequential(*(layer for _, layer in layers)),
        names=dict(enumerate(LABELS)),
    ).eval()


@cache
@torch.no_grad()
def _seeded_model(masks, bins):
    with torch.random.fork_rng([]):
        model = _model(masks, bins)
    photos = [Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path in PHOTOS.values()]
    images = torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 255
    prefixes = ["", "one2one_"][: 1 + (bins == 1)]

    def run():
        return [plain_yolo.raw_outputs(model, images, prefix) for prefix in prefixes]

    spreads = {r"cv2\.\d\.2$": 0.2 if bins == 1 else 0.5, r"cv3\.\d\.2$": 1.5}
    calibrate.calibrate(model, calibrate.initial_layout(model), run, spreads)
    head = model.model[-1]
    for prefix, outputs in zip(prefixes, run(), strict=True):
        for logits, branch in zip(outputs.logits, getattr(head, f"{prefix}cv3"), strict=True):
            # Every class fires in a few cells of every level.
            high = logits.transpose(0, 1).flatten(1).quantile(1 - _FIRING_SHARE / len(LABELS), 1)
            branch[-1].bias += torch.tensor(0.3).logit() - high
        for branch in getattr(head, f"{prefix}cv2"):
            # Boxes are some four cells wide.
            branch[-1].bias += 2 if bins == 1 else -(torch.arange(bins) - 2).abs().repeat(4)
    return model.half()
