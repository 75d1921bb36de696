"""What `image_size` does to a spec."""

from numbers import Integral

from objdet.errors import ObjdetError
from objdet.specs import Fit, ModelSpec, Stretch, Within

SMALLEST, LARGEST = 32, 8192


def input_side(value: object) -> int:
    if not isinstance(value, Integral) or not SMALLEST <= int(value) <= LARGEST:
        raise ValueError(f"it must be one whole number from {SMALLEST} to {LARGEST}")
    return int(value)


def check_image_size(image_size: object) -> int | None:
    """The `image_size` argument, if one was given."""
    try:
        return None if image_size is None else input_side(image_size)
    except ValueError as error:
        raise ObjdetError(f"image_size is {image_size!r}, but {error}") from error


def with_image_size(spec: ModelSpec, side: int) -> ModelSpec:
    """Set the side of a square input, or else the shorter side. Anchors keep their pixel sizes."""
    old = spec.preprocess.size
    new: Stretch | Fit | Within
    if isinstance(old, Stretch | Within):
        scale = side / min(old.height, old.width)
        new = old.replace(height=round(old.height * scale), width=round(old.width * scale))
    else:
        # Only a Detectron2 config can turn resizing off.
        old = old or Fit(rounding="two_step")
        scale = side / old.shorter
        new = old.replace(shorter=side, longer=max(1, round(old.longer * scale)))
    canvas = spec.preprocess.canvas
    if canvas != (1, 1):
        canvas = (max(1, round(canvas[0] * scale)), max(1, round(canvas[1] * scale)))
    preprocess = spec.preprocess.replace(size=new, canvas=canvas)
    spec.network.check_input(preprocess)
    return spec.replace(preprocess=preprocess)
