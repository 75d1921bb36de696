"""Models with reproducible random weights."""

import json
import math
import pickle
import re
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch

from objdet import specs
from objdet.checkpoints.migrations import key_as_version_1
from objdet.checkpoints.parts import ModelParts
from objdet.detector import Detector
from objdet.models import build_network
from objdet.options import choose_settings
from objdet.runtime.target import Target
from objdet.zoo.manifest import find_model
from testkit.reference.seeded import seeded_state_dict

REFERENCE = Path(__file__).parent / "reference"
PHOTOS = {path.name: path for path in sorted((REFERENCE / "photos").iterdir())}
LABELS = ("bolt", "nut", "washer")
FIRST_RELEASE_FAMILIES = [
    "detr_resnet50",
    "mask_rcnn_resnet50_detectron2",
    "mask_rcnn_resnet50_v2_torchvision",
    "retinanet_resnet50_mmdet",
    "ssd300_vgg16_mmdet",
    "yolact_plus_resnet50",
    "yolact_resnet50",
    "yolov2_darknet19",
]
# In no zoo: a cascade on Swin, with GroupNorm, LayerNorm and soft NMS.
COMPOSITE = "composite_rcnn"
# One of each forward, between them with every convention that a spec can hold.
FAMILIES = [*FIRST_RELEASE_FAMILIES, "rtmdet_ins_tiny_mmdet", COMPOSITE]
# The layers that move boxes, and those that end a residual branch.
_QUIET = re.compile(
    r"deltas\.(w|output)|offsets|earlier.*box_head\.linears|conv3|stages\..*\.(output|fc2)"
)


def recording(case):
    return json.loads((REFERENCE / "cases" / case / "expected.json").read_text(encoding="utf-8"))


def seeded_checkpoint(case, folder):
    """Save a reference case's tensors in the container that its origin uses."""
    tensors = seeded_state_dict(REFERENCE / "cases" / case / "layout.json")
    container = recording(case)["container"]
    path = Path(folder) / ("model_final.pkl" if container == "pickle" else "model_final.pth")
    if container == "pickle":
        arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
        path.write_bytes(pickle.dumps({"model": arrays, "__author__": "seeded"}, protocol=4))
    elif container == "bare":
        torch.save(tensors, path)
    else:
        torch.save({container: tensors} | ({"meta": {}} if container != "model" else {}), path)
    return path


def hollow_state_dict(case):
    """A reference case's keys and shapes, filled with ones."""
    layout = json.loads((REFERENCE / "cases" / case / "layout.json").read_text(encoding="utf-8"))
    return {key: torch.ones(()).expand(entry["shape"]) for key, entry in layout.items()}


def seeded_parts(name, spec, labels=LABELS):
    """He-scaled weights for any spec, with boxes that stay near their anchors."""
    weights, is_rtmdet = {}, isinstance(spec.network, specs.RTMDet)
    for key, empty in build_network(spec).state_dict().items():
        # By the first release's names, so that the files which it wrote are of these very weights.
        seed = zlib.crc32(key_as_version_1(key, spec.network.family).encode())
        noise = np.random.RandomState(seed).standard_normal(empty.shape)
        if empty.ndim == 1:
            noise = 0.05 * noise + bool(re.search(r"norm(\d|s\.\d)?\.weight$", key))
            noise += 2 * bool(re.fullmatch(r"boxes\.\d\.output\.bias", key) and is_rtmdet)
            if key.endswith("stem.bias") and isinstance(spec.network.backbone, specs.Swin):
                noise *= 20  # Or its norm would magnify the rounding in a photo's flat parts.
        else:
            noise -= noise.mean(axis=tuple(range(1, noise.ndim)), keepdims=True)
            noise *= math.sqrt(2 / empty[0].numel()) * (0.3 if _QUIET.search(key) else 1.0)
        weights[key] = torch.from_numpy(noise).float()
    return ModelParts(name, spec, weights, tuple(labels))


def composite_spec():
    spec = find_model("cascade_mask_rcnn_resnet50_mmdet").spec
    network = spec.network
    network = network.replace(
        backbone=specs.Swin(),
        neck=network.neck.replace(norm=specs.Norm(kind="group", groups=4)),
        # With random weights, a refined box that rounding moves to another level scores anew.
        box_head=network.box_head.replace(pooler=specs.Pooler(levels=1, sampling_ratio=2)),
        mask_head=network.mask_head.replace(norm=specs.Norm(kind="layer")),
        cascade=network.cascade.replace(earlier=network.cascade.earlier[:1]),
    )
    return spec.replace(network=network, soft_nms=specs.SoftNms())


def with_roi_heads(network, change_box_head, change_mask_head):
    """An R-CNN whose heads are changed in every stage."""
    *earlier, last = (
        specs.CascadeStage(
            box_head=change_box_head(stage.box_head),
            mask_head=stage.mask_head and change_mask_head(stage.mask_head),
        )
        for stage in network.stages
    )
    cascade = network.cascade and network.cascade.replace(earlier=earlier)
    return network.replace(box_head=last.box_head, mask_head=last.mask_head, cascade=cascade)


@cache
def tiny_parts(name):
    """A zoo model's family and conventions, shrunk to run in milliseconds."""
    spec = composite_spec() if name == COMPOSITE else find_model(name).spec
    network = spec.network
    if isinstance(getattr(network, "backbone", None), specs.ResNet):
        backbone = network.backbone.replace(
            blocks=(1, 1, 1, 1), group_width=8, stem_channels=8, first_stage_channels=16
        )
        network = network.replace(backbone=backbone.replace(groups=min(backbone.groups, 2)))
    elif isinstance(getattr(network, "backbone", None), specs.Swin):
        backbone = specs.Swin(channels=16, blocks=(2, 1, 1, 1), heads=(1, 2, 2, 4), window=5)
        network = network.replace(backbone=backbone)
    if hasattr(network, "neck"):
        network = network.replace(neck=network.neck.replace(channels=16))
    if isinstance(network, specs.RCNN):
        network = with_roi_heads(
            network.replace(rpn=network.rpn.replace(convs=(16,), top_k=50, count=30)),
            lambda head: head.replace(linears=(32,), convs=head.convs and (16,)),
            lambda head: head.replace(convs=(16,), upsample_channels=16),
        )
    elif isinstance(network, specs.RTMDet):
        backbone = specs.CspNext(stem_channels=8, channels=(16, 16, 32, 32), blocks=(1, 1, 1, 1))
        network = network.replace(
            backbone=backbone, head=network.head.replace(channels=16), top_k=50
        )
    elif isinstance(network, specs.RetinaNet):
        norm = network.box_norm and network.box_norm.replace(groups=4)
        network = network.replace(tower=(16, 16), top_k=50, class_norm=norm, box_norm=norm)
    elif isinstance(network, specs.Detr):
        network = network.replace(width=32, heads=2, hidden=64, layers=2, queries=20)

    size = spec.preprocess.size
    if isinstance(size, specs.Fit):
        size = size.replace(shorter=128, longer=192)
    elif not isinstance(network, specs.SSD):
        side = 256 if getattr(network, "rescore", False) else 128
        size = size.replace(height=side, width=side)
    border = spec.preprocess.border and spec.preprocess.border.replace(height=170, width=150)
    preprocess = spec.preprocess.replace(size=size, std=(58.0, 57.0, 57.0), border=border)
    if border is not None:  # So that it has padding too.
        preprocess = preprocess.replace(pad_to=32)
    thresholds = spec.thresholds.replace(min_score=0.3, max_detections=20)
    spec = spec.replace(network=network, preprocess=preprocess, classes=3, thresholds=thresholds)
    return seeded_parts("tiny", spec)


def tiny_detector(name, device="cpu", precision="fp32", backend="torch"):
    return Detector(tiny_parts(name), Target(device, precision, backend))


def tiny_model(masks=True):
    return tiny_detector(f"{'mask' if masks else 'faster'}_rcnn_resnet50_detectron2")


def settings_of(model, **options):
    """What an engine is given for a call with these options."""
    return choose_settings(model.thresholds, model.labels, options)
