"""From an image to a network's input."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from objdet.specs.base import Spec

Byte = Annotated[int, Field(ge=0, le=255)]


class Stretch(Spec):
    """Resize to a fixed size, ignoring the aspect ratio."""

    kind: Literal["stretch"] = "stretch"
    height: PositiveInt
    width: PositiveInt


class Fit(Spec):
    """Scale the shorter side to `shorter`, unless the longer would then exceed `longer`.

    `rounding` is the arithmetic, which decides the last pixel: one factor, rounded to `nearest`
    (MMDetection) or by `floor` (torchvision); `two_step`, a second factor for the cap
    (Detectron2); `shorter_first`, rounding that side and flooring the other (transformers). Each
    side is then cut down to a `multiple`.
    """

    kind: Literal["fit"] = "fit"
    shorter: PositiveInt = 800
    longer: PositiveInt = 1333
    rounding: Literal["nearest", "floor", "two_step", "shorter_first"]
    multiple: PositiveInt = 1


class Within(Spec):
    """Scale to fit a box, keeping the aspect ratio and rounding down."""

    kind: Literal["within"] = "within"
    height: PositiveInt
    width: PositiveInt


class Letterbox(Spec):
    """Scale to fit a box, rounding to the nearest pixel, and centre on the grey level `fill`.

    The box is rounded up to a multiple of `pad_to`. In validation, sides are rounded up instead,
    and get at least half of `pad_to` as padding.
    """

    kind: Literal["letterbox"] = "letterbox"
    height: PositiveInt
    width: PositiveInt
    fill: Byte = 114


class Border(Spec):
    """Pixels of the RGB colour `fill`, added right of and below the resized image.

    They bring it to at least `height` x `width`, to a `square` if asked, and then to a `multiple`.
    Unlike padding, they count as image: the network clips its boxes to their far edges.
    """

    height: PositiveInt = 1
    width: PositiveInt = 1
    square: bool = False
    multiple: PositiveInt = 1
    fill: tuple[Byte, Byte, Byte] = (0, 0, 0)


class Preprocess(Spec):
    """From an RGB image to the network's input. A `size` of None keeps the image's own.

    Of the bilinear filters, `float` and `opencv` (its integer arithmetic) do not antialias, and
    `pillow` and `torch` (on bytes) do; `bicubic` (on bytes) does not. `mean` and `std` are on the
    0-255 scale, in the order of `channels`. After any `border`, and after normalising, zeros are
    added right and below, to a multiple of `pad_to` and at least to the height and width of
    `canvas`. A `Letterbox` pads its own way.
    """

    size: Annotated[Stretch | Fit | Within | Letterbox, Field(discriminator="kind")] | None
    filter: Literal["float", "opencv", "pillow", "torch", "bicubic"]
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (58.395, 57.12, 57.375)
    pad_to: PositiveInt = 1
    canvas: tuple[PositiveInt, PositiveInt] = (1, 1)
    border: Border | None = None
