"""Models with reproducible random weights."""

import json
import math
import pickle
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
# One of each forward, between them with every convention that a spec can hold.
FAMILIES = [
    "detr_resnet50",
    "mask_rcnn_resnet50_detectron2",
    "mask_rcnn_resnet50_v2_torchvision",
    "retinanet_resnet50_mmdet",
    "ssd300_vgg16_mmdet",
    "yolact_plus_resnet50",
    "yolact_resnet50",
    "yolov2_darknet19",
]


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
    weights = {}
    for key, empty in build_network(spec).state_dict().items():
        # By the first release's names, so that the files which it wrote are of these very weights.
        seed = zlib.crc32(key_as_version_1(key, spec.network.family).encode())
        noise = np.random.RandomState(seed).standard_normal(empty.shape)
        if empty.ndim == 1:
            noise = 0.05 * noise + key.endswith(("norm.weight",))
        else:
            noise -= noise.mean(axis=tuple(range(1, noise.ndim)), keepdims=True)
            quiet = any(part in key for part in ("deltas.w", "deltas.output", "conv3", "offsets"))
            noise *= math.sqrt(2 / empty[0].numel()) * (0.3 if quiet else 1.0)
        weights[key] = torch.from_numpy(noise).float()
    return ModelParts(name, spec, weights, tuple(labels))


@cache
def tiny_parts(name):
    """A zoo model's family and conventions, shrunk to run in milliseconds."""
    spec = find_model(name).spec
    network = spec.network
    if isinstance(getattr(network, "backbone", None), specs.ResNet):
        backbone = network.backbone.replace(
            blocks=(1, 1, 1, 1), group_width=8, stem_channels=8, first_stage_channels=16
        )
        network = network.replace(backbone=backbone.replace(groups=min(backbone.groups, 2)))
    if hasattr(network, "neck"):
        network = network.replace(neck=network.neck.replace(channels=16))
    if isinstance(network, specs.RCNN):
        masks = network.mask_head and network.mask_head.replace(convs=(16,), upsample_channels=16)
        network = network.replace(
            rpn=network.rpn.replace(convs=(16,), top_k=50, count=30),
            box_head=network.box_head.replace(
                linears=(32,), convs=network.box_head.convs and (16,)
            ),
            mask_head=masks,
        )
    elif isinstance(network, specs.RetinaNet):
        network = network.replace(tower=(16, 16), top_k=50)
    elif isinstance(network, specs.Detr):
        network = network.replace(width=32, heads=2, hidden=64, layers=2, queries=20)

    size = spec.preprocess.size
    if isinstance(size, specs.Fit):
        size = size.replace(shorter=128, longer=192)
    elif not isinstance(network, specs.SSD):
        side = 256 if getattr(network, "rescore", False) else 128
        size = size.replace(height=side, width=side)
    preprocess = spec.preprocess.replace(size=size, std=(58.0, 57.0, 57.0))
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
