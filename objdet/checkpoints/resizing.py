"""What `image_size` does to a spec."""

from numbers import Integral

from objdet.errors import ObjdetError
from objdet.specs import SSD, Fit, ModelSpec, Stretch

SMALLEST, LARGEST = 32, 8192


def input_side(value: object) -> int:
    if not isinstance(value, Integral) or not SMALLEST <= int(value) <= LARGEST:
        raise ValueError(f"it must be one whole number from {SMALLEST} to {LARGEST}")
    return int(value)


def with_image_size(spec: ModelSpec, side: int) -> ModelSpec:
    """Set the side of a square input, or else the shorter side. Anchors keep their pixel sizes."""
    old = spec.preprocess.size
    new: Stretch | Fit
    if isinstance(old, Stretch):
        scale = side / min(old.height, old.width)
        new = Stretch(height=round(old.height * scale), width=round(old.width * scale))
    else:
        # Only a Detectron2 config can turn resizing off.
        old = old or Fit(rounding="two_step")
        new = old.replace(shorter=side, longer=max(1, round(old.longer * side / old.shorter)))
    if isinstance(spec.network, SSD) and new != old:
        raise ObjdetError(
            f"image_size={side} does not fit SSD300, whose layers and anchors fix its input size"
        )
    return spec.replace(preprocess=spec.preprocess.replace(size=new))
