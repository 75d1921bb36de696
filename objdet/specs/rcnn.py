"""The two-stage family."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from objdet.specs.backbones import ResNet, StagedBackbone
from objdet.specs.base import Fraction, Spec
from objdet.specs.family import Family, MaskLayout
from objdet.specs.layers import Norm
from objdet.specs.parts import FPN, Anchors, BoxCoder


class Pooler(Spec):
    """RoIAlign over the first `levels` of the pyramid.

    A box whose sqrt(area) is below twice `finest_size` pools from the finest level, and each
    doubling moves it one up. A `sampling_ratio` of 0 takes ceil(bin size) samples along each axis.
    """

    size: PositiveInt = 7
    sampling_ratio: NonNegativeInt = 0
    aligned: bool = True
    levels: PositiveInt = 4
    finest_size: PositiveFloat = 56.0


class RPN(Spec):
    """The region proposal network. `convs` are the widths of its 3x3 layers.

    Each level's `top_k` anchors enter NMS, and the best `count` become proposals.
    """

    anchors: Anchors
    convs: tuple[PositiveInt, ...] = (256,)
    coder: BoxCoder = BoxCoder(min_side=0.0)
    top_k: PositiveInt = 1000
    iou_threshold: Fraction = 0.7
    count: PositiveInt = 1000


class BoxHead(Spec):
    """R-CNN's second stage. Its classifier has a background logit under either `activation`.

    `norm` follows each of the `convs`, here and in the mask head.
    """

    pooler: Pooler = Pooler()
    convs: tuple[PositiveInt, ...] = ()
    linears: tuple[PositiveInt, ...] = (1024, 1024)
    coder: BoxCoder = BoxCoder(scale=(0.1, 0.1, 0.2, 0.2))
    class_agnostic: bool = False
    activation: Literal["softmax", "sigmoid"] = "softmax"
    norm: Norm | None = None


class MaskHead(Spec):
    """`whole_pixels` pastes into the box grown by one mask cell and truncated to integers."""

    pooler: Pooler = Pooler(size=14)
    convs: tuple[PositiveInt, ...] = (256, 256, 256, 256)
    upsample_channels: PositiveInt = 256
    class_agnostic: bool = False
    threshold: Fraction = 0.5
    whole_pixels: bool = False
    norm: Norm | None = None


class CascadeStage(Spec):
    box_head: BoxHead
    mask_head: MaskHead | None = None


class Cascade(Spec):
    """The stages before an R-CNN's own heads, each of which hands its boxes to the next.

    Scores come from the `mean` of all stages' logits, or of their scores. Masks are the mean of all
    mask heads' probabilities, for the final boxes.
    """

    earlier: tuple[CascadeStage, ...]
    mean: Literal["logits", "scores"]


class RCNN(Family):
    family: Literal["rcnn"] = "rcnn"
    backbone: StagedBackbone = ResNet()
    neck: FPN = FPN()
    rpn: RPN
    box_head: BoxHead = BoxHead()
    mask_head: MaskHead | None = None
    cascade: Cascade | None = None

    @model_validator(mode="after")
    def _masks_can_be_averaged(self) -> Self:
        side = self.mask_head and self.mask_head.pooler.size
        if any(stage.mask_head and stage.mask_head.pooler.size != side for stage in self.stages):
            raise ValueError("the stages' masks must have one size")
        return self

    @property
    def stages(self) -> tuple[CascadeStage, ...]:
        """The RoI heads in the order they run."""
        last = CascadeStage(box_head=self.box_head, mask_head=self.mask_head)
        return (*self.cascade.earlier, last) if self.cascade else (last,)

    @property
    def name(self) -> str:
        if self.cascade:
            return "Cascade Mask R-CNN" if self.mask_head else "Cascade R-CNN"
        return "Mask R-CNN" if self.mask_head else "Faster R-CNN"

    @property
    def anchor_spec(self) -> Anchors:
        return self.rpn.anchors

    @property
    def mask_layout(self) -> MaskLayout | None:
        if (head := self.mask_head) is None:
            return None
        return MaskLayout("whole_pixel_box" if head.whole_pixels else "box", head.threshold)
