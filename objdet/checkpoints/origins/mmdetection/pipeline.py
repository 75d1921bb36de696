"""The pre-processing and class names of an MMDetection config's test dataset.

The top-level `test_pipeline` and `img_norm_cfg` go stale when a child config overrides the
dataset, so they are never read.
"""

from typing import Any

from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import (
    count,
    flag,
    is_list,
    level,
    list_of,
    number,
    positive,
    text,
    three,
    unchanged,
)
from objdet.checkpoints.configs.values import pixels as length
from objdet.errors import CheckpointError
from objdet.specs import Border, Fit, Preprocess, Stretch

# Steps that leave the pixels alone. RandomFlip obeys MultiScaleFlipAug's `flip`.
_PACKING = ("LoadAnnotations", "PackDetInputs", "Collect", "DefaultFormatBundle", "ImageToTensor")
_RAW = Preprocess(size=None, filter="opencv", channels="bgr", mean=(0, 0, 0), std=(1, 1, 1))


def read_dataset(config: Section, model: Section) -> tuple[Preprocess, Any]:
    """How test images are prepared, and whatever the config gives as their class names."""
    if "data" in config and "data_preprocessor" not in model:
        dataset = _innermost(config.section("data"), "test")
        return _version_2(_steps(dataset, "pipeline")), dataset.get("classes", unchanged, None)
    loader = config.section(config.spelling("test_dataloader", "val_dataloader"))
    dataset = _innermost(loader, "dataset")
    names = dataset.section("metainfo", optional=True)
    return (
        _version_3(_steps(dataset, "pipeline"), model.section("data_preprocessor", optional=True)),
        names.get(names.spelling("classes", "CLASSES"), unchanged, None),
    )


def _innermost(parent: Section, key: str) -> Section:
    """Descend through dataset wrappers to the one with a pipeline."""
    while True:
        value = parent.get(key, unchanged)
        if isinstance(value, list) and value:
            dataset = Section(value[0], f"{parent.name(key)}[0]", parent)
        else:
            dataset = Section(value, parent.name(key), parent)
        key = dataset.spelling("pipeline", "dataset", "datasets")
        if key == "pipeline":
            return dataset
        parent = dataset


def _steps(parent: Section, key: str) -> list[Section]:
    """The steps that touch pixels, last first, for `_take` to consume."""
    values = parent.get(key, list_of(unchanged))
    steps = [
        Section(value, f"{parent.name(key)}[{index}]", parent) for index, value in enumerate(values)
    ]
    return [step for step in reversed(steps) if step.get("type", text) not in _PACKING]


def _take(steps: list[Section], *types: str) -> Section | None:
    return steps.pop() if steps and steps[-1].get("type", text) in types else None


def _refuse_rest(steps: list[Section]) -> None:
    if steps:
        steps[-1].refuse("type", "objdet runs no such step at that point of a test pipeline")


def _version_3(steps: list[Section], preprocessor: Section) -> Preprocess:
    pixels = _load(steps)
    if resize := _take(steps, "Resize"):
        pixels = _resize(pixels, resize, _scale(resize, "scale"), keeps_ratio=False)
    if pad := _take(steps, "Pad"):
        pixels = pixels.replace(border=_border(pad))
    _refuse_rest(steps)
    preprocessor.require(type="DetDataPreprocessor", pad_value=0)
    preprocessor.waive("pad_mask mask_pad_value pad_seg seg_pad_value boxtype2tensor")
    preprocessor.waive("non_blocking batch_augments")
    swaps = [preprocessor.get(key, flag, False) for key in ("bgr_to_rgb", "rgb_to_bgr")]
    pixels = pixels.replace(pad_to=preprocessor.get("pad_size_divisor", count, 1))
    return _normalise(pixels, preprocessor, to_rgb=any(swaps))


def _border(pad: Section) -> Border:
    """In 3.x, Pad comes before normalising, and makes its result the image's size."""

    def colour(value: Any) -> tuple[int, ...]:
        """As RGB. The pixels are still in OpenCV's order."""
        return list_of(level, 3)(value if is_list(value) else [value] * 3)[::-1]

    pad.require(padding_mode="constant")
    if isinstance(pad.get("pad_val", unchanged, 0), dict):
        pad.section("pad_val").waive("seg mask masks")
        fill = pad.section("pad_val").get("img", colour, (0, 0, 0))
    else:
        fill = pad.get("pad_val", colour, (0, 0, 0))
    if "size" in pad:
        pad.require(size_divisor=None, pad_to_square=False)
    width, height = pad.get("size", list_of(length, 2), (1, 1))
    square, multiple = pad.get("pad_to_square", flag, False), pad.get("size_divisor", length, 1)
    pad.close()
    return Border().replace(height=height, width=width, square=square, multiple=multiple, fill=fill)


def _version_2(outer: list[Section]) -> Preprocess:
    pixels = _load(outer)
    wrapper = _take(outer, "MultiScaleFlipAug")
    _refuse_rest(outer)
    if wrapper is None:
        raise CheckpointError("the config's test pipeline has no MultiScaleFlipAug")
    if wrapper.get("flip", flag, False):
        wrapper.refuse("flip", "objdet does no test-time augmentation")
    wrapper.waive("flip_direction")
    scale = _scale(wrapper, "img_scale")
    steps = [s for s in _steps(wrapper, "transforms") if s.get("type", text) != "RandomFlip"]
    wrapper.close()
    if resize := _take(steps, "Resize"):
        resize.waive("img_scale multiscale_mode ratio_range")  # The wrapper's scale wins.
        resize.require(override=False)
        pixels = _resize(pixels, resize, scale, keeps_ratio=True)
    if normalise := _take(steps, "Normalize"):
        pixels = _normalise(pixels, normalise, to_rgb=normalise.get("to_rgb", flag, True))
    if pad := _take(steps, "Pad"):
        pad.require(size=None, pad_to_square=False)
        if isinstance(pad.get("pad_val", unchanged, 0), dict):
            pad.section("pad_val").require(img=0)
            pad.section("pad_val").waive("masks seg")
        else:
            pad.require(pad_val=0)
        pixels = pixels.replace(pad_to=pad.get("size_divisor", count))
        pad.close()
    _refuse_rest(steps)
    return pixels


def _load(steps: list[Section]) -> Preprocess:
    load = _take(steps, "LoadImageFromFile", "LoadImageFromNDArray", "LoadImageFromWebcam")
    if load is None:
        return _RAW
    load.require(color_type="color", channel_order="bgr")
    load.waive("backend_args file_client_args imdecode_backend ignore_empty")
    is_float = load.get("to_float32", flag, False)
    load.close()
    return _RAW.replace(filter="float") if is_float else _RAW


def _scale(step: Section, key: str) -> tuple[int, ...] | None:
    """The (width, height) to resize to, or None to keep the image's size."""

    def pair(value: Any) -> tuple[int, ...]:
        if isinstance(value, list) and value and isinstance(value[0], list):
            if len(value) > 1:
                raise ValueError("objdet does no test-time augmentation")
            value = value[0]
        return list_of(count, 2)([value] * 2 if isinstance(value, int) else value)

    if key not in step and "scale_factor" in step:
        step.waive(key)
        step.one_of("scale_factor", 1, (1, 1))
        return None
    step.require(scale_factor=None)
    return step.get(key, pair)


def _resize(
    pixels: Preprocess, step: Section, scale: tuple[int, ...] | None, *, keeps_ratio: bool
) -> Preprocess:
    step.require(interpolation="bilinear")
    step.waive("clip_object_border bbox_clip_border")
    filter_name = step.choose("backend", {"cv2": pixels.filter, "pillow": "pillow"}, "cv2")
    keeps_ratio = step.get("keep_ratio", flag, keeps_ratio)
    step.close()
    if scale is None:
        return pixels
    fit = Fit(shorter=min(scale), longer=max(scale), rounding="nearest")
    size = fit if keeps_ratio else Stretch(width=scale[0], height=scale[1])
    return pixels.replace(size=size, filter=filter_name)


def _normalise(pixels: Preprocess, step: Section, *, to_rgb: bool) -> Preprocess:
    pixels = pixels.replace(
        channels="rgb" if to_rgb else "bgr",
        mean=step.get("mean", three(number), pixels.mean),
        std=step.get("std", three(positive), pixels.std),
    )
    step.close()
    return pixels
