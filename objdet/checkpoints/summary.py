"""A model's spec in words, for `objdet inspect`."""

import json
from collections.abc import Iterable

from objdet.checkpoints.origins.recipe import Sources
from objdet.checkpoints.parts import ModelParts
from objdet.specs import (
    RCNN,
    SSD,
    Anchors,
    Darknet53,
    Detr,
    ModelSpec,
    Preprocess,
    ResNet,
    Stretch,
    Transformers,
    Within,
    Yolact,
    YoloV2,
)

_FILTERS = {
    "bicubic": "bicubic",
    "float": "bilinear on floats",
    "opencv": "OpenCV's bilinear",
    "pillow": "Pillow's bilinear, antialiased",
    "torch": "PyTorch's bilinear, antialiased",
}


def summarise(parts: ModelParts, sources: Sources, names_source: str) -> list[tuple[str, str, str]]:
    spec, network, limits = parts.spec, parts.spec.network, parts.spec.thresholds
    pixels = spec.preprocess
    unused = f" ({spec.unused_classes} more outputs unused)" if spec.unused_classes else ""
    rows = [
        ("architecture", _architecture(spec), sources.architecture),
        ("classes", f"{spec.classes}{unused}", "the classifier's shape"),
        ("labels", _labels(parts.labels), names_source),
        ("input size", _size(pixels), sources.size),
        (
            "pre-processing",
            f"{pixels.channels.upper()}; mean {_numbers(pixels.mean)}; std {_numbers(pixels.std)}; "
            f"{_FILTERS[pixels.filter]}",
            sources.preprocessing,
        ),
    ]
    thresholds = f"min_score {limits.min_score:g} ({limits.floor:g} in evaluation); "
    if not isinstance(network, Detr | Transformers):
        anchors = network.proposals.anchors if isinstance(network, RCNN) else network.anchors
        rows.append(("anchors", _anchors(anchors), sources.anchors))
        thresholds += f"iou_threshold {limits.iou_threshold:g}; "
    thresholds += f"max_detections {limits.max_detections}"
    return [*rows, ("thresholds", thresholds, sources.thresholds)]


def _labels(labels: tuple[str, ...]) -> str:
    shown = labels if len(labels) <= 20 else (*labels[:18], "...", labels[-1])
    return ", ".join(shown)


def _architecture(spec: ModelSpec) -> str:
    network = spec.network
    if isinstance(network, Transformers):
        return f"{json.loads(network.config).get('model_type')}, built by transformers"
    if isinstance(network, SSD):
        return "SSD300 on VGG-16"
    if isinstance(network, YoloV2):
        return "YOLOv2 on DarkNet-19"
    if isinstance(network, RCNN):
        family = "Mask R-CNN" if network.mask_head else "Faster R-CNN"
    elif isinstance(network, Yolact):
        family = "YOLACT++" if network.rescore else "YOLACT"
    else:
        family = "DETR" if isinstance(network, Detr) else "RetinaNet"
    return f"{family} on {_trunk(network.trunk)}"


def _trunk(trunk: ResNet | Darknet53) -> str:
    if isinstance(trunk, Darknet53):
        return "Darknet-53"
    depth = 3 * sum(trunk.blocks) + 2
    name = f"ResNet-{depth}"
    if trunk.groups > 1:
        name = f"ResNeXt-{depth} {trunk.groups}x{trunk.group_width}d"
    if trunk.stride_in_1x1:
        name += ", strided in the 1x1 convolutions"
    if deformable := sum(map(len, trunk.deformable)):
        name += f", {deformable} {'modulated ' if trunk.modulated else ''}deformable blocks"
    return name


def _size(preprocess: Preprocess) -> str:
    size = preprocess.size
    if size is None:
        words = "the image's own"
    elif isinstance(size, Stretch):
        words = f"stretched to {size.width} x {size.height}"
    elif isinstance(size, Within):
        words = f"fitted within {size.width} x {size.height}"
    else:
        words = f"shorter side {size.shorter}, longer at most {size.longer}"
    if preprocess.pad_to > 1:
        words += f", padded to a multiple of {preprocess.pad_to}"
    return words


def _anchors(anchors: Anchors) -> str:
    if anchors.shapes:
        return " | ".join(
            ", ".join(f"{width:.0f}x{height:.0f}" for width, height in level)
            for level in anchors.shapes
        )
    sizes, ratios = (" | ".join(map(_numbers, rows)) for rows in (anchors.sizes, anchors.ratios))
    return f"sizes {sizes}; ratios {ratios}{'; made square' if anchors.height_is_width else ''}"


def _numbers(values: Iterable[float]) -> str:
    return ", ".join(f"{round(value, 3):g}" for value in values)
