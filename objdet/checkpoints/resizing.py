"""What `image_size` does to a spec."""

from objdet.options import whole_number
from objdet.specs import Fit, Letterbox, ModelSpec, Stretch, Within

# A backbone's last stage has a stride of 32. Above the largest, one image's maps take many GB.
SMALLEST_SIDE, LARGEST_SIDE = 32, 8192


def check_image_size(image_size: object) -> int | None:
    """The `image_size` argument, if one was given."""
    if image_size is None:
        return None
    return whole_number("image_size", image_size, SMALLEST_SIDE, LARGEST_SIDE)


def with_image_size(spec: ModelSpec, side: int) -> ModelSpec:
    """Set the side of a square input, the longer of a letterbox, or else the shorter side.

    Anchors keep their pixel sizes.
    """
    old = spec.preprocess.size
    new: Stretch | Fit | Within | Letterbox
    if isinstance(old, Stretch | Within | Letterbox):
        scale = side / (max if isinstance(old, Letterbox) else min)(old.height, old.width)
        new = old.replace(height=round(old.height * scale), width=round(old.width * scale))
    else:
        # Only a Detectron2 config can turn resizing off.
        old = old or Fit(rounding="two_step")
        scale = side / old.shorter
        new = old.replace(shorter=side, longer=max(1, round(old.longer * scale)))

    def scaled(length: int) -> int:
        """A least length of 1 is none, at any scale."""
        return length if length == 1 else max(1, round(length * scale))

    canvas, border = tuple(map(scaled, spec.preprocess.canvas)), spec.preprocess.border
    if border is not None:
        border = border.replace(height=scaled(border.height), width=scaled(border.width))
    preprocess = spec.preprocess.replace(size=new, canvas=canvas, border=border)
    spec.network.check_input(preprocess)
    return spec.replace(preprocess=preprocess)
