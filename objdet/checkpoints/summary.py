"""A model's spec in words, for `objdet inspect`."""

from collections.abc import Iterable

from objdet.checkpoints.parts import ModelParts
from objdet.checkpoints.recipe import Sources
from objdet.specs import (
    Anchors,
    Border,
    Letterbox,
    Preprocess,
    Stretch,
    Within,
)

_MOST_LABELS_SHOWN = 20  # All of Pascal VOC's, and about two lines.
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
        ("architecture", network.title, sources.architecture),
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
    thresholds = f"min_score {limits.min_score:g} ({limits.eval_min_score:g} in evaluation); "
    if anchors := network.anchor_spec:
        rows.append(("anchors", _anchors(anchors), sources.anchors))
    if (soft := spec.soft_nms) is not None:
        sigma = f" of sigma {soft.sigma:g}" if soft.method == "gaussian" else ""
        thresholds += f"{soft.method} soft NMS{sigma} down to {soft.min_score:g}; "
    if network.uses_nms:
        thresholds += f"iou_threshold {limits.iou_threshold:g}; "
    thresholds += f"max_detections {limits.max_detections}"
    return [*rows, ("thresholds", thresholds, sources.thresholds)]


def _labels(labels: tuple[str, ...]) -> str:
    shown = labels
    if len(labels) > _MOST_LABELS_SHOWN:
        shown = (*labels[: _MOST_LABELS_SHOWN - 2], "...", labels[-1])
    return ", ".join(shown)


def _size(preprocess: Preprocess) -> str:
    size = preprocess.size
    if size is None:
        words = "the image's own"
    elif isinstance(size, Stretch):
        words = f"stretched to {size.width} x {size.height}"
    elif isinstance(size, Letterbox):
        words = f"letterboxed within {size.width} x {size.height}"
    elif isinstance(size, Within):
        words = f"fitted within {size.width} x {size.height}"
    else:
        words = f"shorter side {size.shorter}, longer at most {size.longer}"
    if preprocess.border is not None:
        words += f", {_border(preprocess.border)}"
    if preprocess.pad_to > 1:
        words += f", padded to a multiple of {preprocess.pad_to}"
    return words


def _border(border: Border) -> str:
    goals = {
        f"{border.width} x {border.height}": border.width * border.height > 1,
        "a square": border.square,
        f"a multiple of {border.multiple}": border.multiple > 1,
    }
    size = " and ".join(goal for goal, is_set in goals.items() if is_set)
    return f"filled up to {size or 'its own size'} with RGB {_numbers(border.fill)}"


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
