"""RTMDet and RTMDet-Ins."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from objdet.specs.backbones import CspNext
from objdet.specs.base import Spec
from objdet.specs.family import Family, MaskLayout
from objdet.specs.layers import Unit, is_folded
from objdet.specs.parts import BoxCoder


class PAFPN(Spec):
    """A top-down and then a bottom-up path over the backbone's stages from `first_stage` on.

    Each join is a CSP layer of `blocks`, whose branches have `expand_ratio` of its channels.
    """

    first_stage: NonNegativeInt = 1
    channels: PositiveInt = 256
    blocks: NonNegativeInt = 3
    expand_ratio: PositiveFloat = 0.5
    upsample: Literal["nearest", "bilinear"] = "nearest"
    unit: Unit = Unit()


class DynamicMasks(Spec):
    """Each detection predicts a small network of 1 x 1 layers, which turns prototypes into a mask.

    `hidden` has the widths of that network's inner layers. `threshold` is a probability.
    """

    prototypes: PositiveInt = 8
    hidden: tuple[PositiveInt, ...] = (8, 8)
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5

    @property
    def layers(self) -> list[tuple[int, int]]:
        """Each one's inputs and outputs. The first reads two coordinates, then the prototypes."""
        return list(pairwise([2 + self.prototypes, *self.hidden, 1]))


class RTMDetHead(Spec):
    """On each level, towers of `depth` units, and outputs with a kernel of `output_kernel`.

    A cell's point is (index + `offset`) times its level's stride. The box branch gives the four
    `distances` from there, in strides: as they are, through exp, or through a ReLU. With
    `objectness`, a score is the geometric mean of the class's and of one from the box tower. With
    `shares_convs`, a file has one convolution for all levels, and a norm for each.
    """

    strides: tuple[PositiveInt, ...] = (8, 16, 32)
    offset: float = 0.0
    channels: PositiveInt = 256
    depth: NonNegativeInt = 2
    output_kernel: Literal[1, 3] = 1
    distances: Literal["plain", "exp", "relu"] = "plain"
    objectness: bool = False
    shares_convs: bool = True
    unit: Unit = Unit()


class RTMDet(Family):
    """`top_k` caps the (cell, class) pairs of each level.

    With `masks`, the class tower is the box tower too: MMDetection trains it so.
    """

    family: Literal["rtmdet"] = "rtmdet"
    backbone: CspNext
    neck: PAFPN
    head: RTMDetHead
    coder: BoxCoder = BoxCoder(distance_bins=1, cap="none", min_side=0.0)
    top_k: PositiveInt = 30_000
    masks: DynamicMasks | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if not 0 < len(self.head.strides) == len(self.backbone.blocks) - self.neck.first_stage:
            raise ValueError("the head needs a stride for each level")
        if self.masks and self.head.unit.separable:
            raise ValueError("a head with masks has no separable units")
        return self

    @property
    def name(self) -> str:
        return "RTMDet-Ins" if self.masks else "RTMDet"

    @property
    def mask_layout(self) -> MaskLayout | None:
        return MaskLayout("bordered_image", 0.0) if self.masks else None

    @property
    def defers_box_tower(self) -> bool:
        """Whether no score depends on it, and it is plain convolutions, which can run at a cell."""
        head = self.head
        is_plain = is_folded(head.unit.norm) and not head.unit.separable
        return is_plain and not (head.objectness or self.masks)

    @property
    def depth(self) -> int:
        return super().depth + self.neck.blocks + self.head.depth
