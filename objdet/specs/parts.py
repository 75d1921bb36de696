"""The parts that several families share: necks, anchors and box coders."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from objdet.specs.base import Spec
from objdet.specs.layers import Norm


class FPN(Spec):
    """An FPN over the backbone's stages from `first_stage` on (0 has stride 4).

    `extra_levels` coarser ones follow, either by `subsample` or by strided convolutions that start
    from the last `backbone` stage, `lateral` or `output`. `extra_relu` puts a ReLU between those.
    `norm` follows the output convolutions and, as the flags say, the lateral and the extra ones.
    """

    first_stage: Annotated[int, Field(ge=0, le=3)] = 0
    channels: PositiveInt = 256
    upsample: Literal["nearest", "bilinear"] = "nearest"
    fuse: Literal["sum", "mean"] = "sum"
    output_relu: bool = False
    extra_levels: NonNegativeInt = 1
    extra_from: Literal["subsample", "backbone", "lateral", "output"] = "subsample"
    extra_relu: bool = False
    norm: Norm | None = None
    lateral_norm: bool = True
    extra_norm: bool = True


class Anchors(Spec):
    """Anchors per level, in input pixels: `sizes` times `ratios` (height / width), or `shapes`.

    A single list of sizes or ratios serves every level. A cell's centre is (index + `offset`)
    times the stride, which is as listed (`fixed`), or input size / cells (`exact`, `floor`).
    """

    strides: tuple[PositiveFloat, ...]
    sizes: tuple[tuple[PositiveFloat, ...], ...] = ()
    ratios: tuple[tuple[PositiveFloat, ...], ...] = ((0.5, 1.0, 2.0),)
    shapes: tuple[tuple[tuple[PositiveFloat, PositiveFloat], ...], ...] = ()
    outer_loop: Literal["size", "ratio"] = "size"
    offset: float = 0.0
    spacing: Literal["fixed", "exact", "floor"] = "fixed"
    whole_corners: bool = False
    height_is_width: bool = False

    def cell(self, level: int) -> list[tuple[float, float]]:
        """Width and height of each anchor in one cell of a level, in the head's channel order."""
        if self.shapes:
            return list(self.shapes[level])
        sizes, ratios = (rows[level % len(rows)] for rows in (self.sizes, self.ratios))
        pairs = [(size, ratio) for size in sizes for ratio in ratios]
        if self.outer_loop == "ratio":
            pairs = [(size, ratio) for ratio in ratios for size in sizes]
        shapes = [(size / math.sqrt(ratio), size * math.sqrt(ratio)) for size, ratio in pairs]
        if self.height_is_width:
            return [(width, width) for width, _ in shapes]
        if self.whole_corners:
            return [(2.0 * round(width / 2), 2.0 * round(height / 2)) for width, height in shapes]
        return shapes


class BoxCoder(Spec):
    """How (dx, dy, dw, dh) * `scale` + `shift` moves a reference box, and what happens next.

    The centre moves by a share of the `reference`'s size, or by a sigmoid within its `cell`. dw and
    dh are capped at ln(62.5) from `above`, on `both` sides, or not at all. Before NMS, boxes are
    clipped to the resized image if `clip`, and dropped unless both sides exceed `min_side`.

    With `distance_bins`, the head gives the distances left, top, right and bottom from the anchor's
    centre instead, in strides. If it is above 1, each is the mean of a softmax over that many.
    """

    scale: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
    shift: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    centre: Literal["reference", "cell"] = "reference"
    cap: Literal["none", "above", "both"] = "above"
    clip: bool = True
    min_side: float | None = None
    distance_bins: NonNegativeInt = 0
