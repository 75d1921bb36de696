"""The two-stage family."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from objdet.specs.backbones import ResNet, StagedBackbone
from objdet.specs.base import Fraction, Spec
from objdet.specs.family import Family, MaskLayout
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
    """R-CNN's second stage. Its classifier has a background logit under either `activation`."""

    pooler: Pooler = Pooler()
    convs: tuple[PositiveInt, ...] = ()
    linears: tuple[PositiveInt, ...] = (1024, 1024)
    coder: BoxCoder = BoxCoder(scale=(0.1, 0.1, 0.2, 0.2))
    class_agnostic: bool = False
    activation: Literal["softmax", "sigmoid"] = "softmax"


class MaskHead(Spec):
    """`whole_pixels` pastes into the box grown by one mask cell and truncated to integers."""

    pooler: Pooler = Pooler(size=14)
    convs: tuple[PositiveInt, ...] = (256, 256, 256, 256)
    upsample_channels: PositiveInt = 256
    class_agnostic: bool = False
    threshold: Fraction = 0.5
    whole_pixels: bool = False


class RCNN(Family):
    family: Literal["rcnn"] = "rcnn"
    backbone: StagedBackbone = ResNet()
    neck: FPN = FPN()
    rpn: RPN
    box_head: BoxHead = BoxHead()
    mask_head: MaskHead | None = None

    @property
    def name(self) -> str:
        return "Mask R-CNN" if self.mask_head else "Faster R-CNN"

    @property
    def anchor_spec(self) -> Anchors:
        return self.rpn.anchors

    @property
    def mask_layout(self) -> MaskLayout | None:
        if (head := self.mask_head) is None:
            return None
        return MaskLayout("whole_pixel_box" if head.whole_pixels else "box", head.threshold)

    @property
    def suits_openvino(self) -> bool:
        return False
