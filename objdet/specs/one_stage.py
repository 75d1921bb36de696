"""The families that predict at every anchor."""

from typing import Literal

from pydantic import PositiveInt

from objdet.errors import ObjdetError
from objdet.specs.backbones import Darknet19, ResNet, SsdVgg, StagedBackbone
from objdet.specs.family import Family, MaskLayout
from objdet.specs.layers import Norm, is_folded
from objdet.specs.parts import FPN, Anchors, BoxCoder
from objdet.specs.preprocess import Preprocess, Stretch


class RetinaNet(Family):
    """`top_k` caps the (anchor, class) pairs of each level.

    A tower's norm follows each of its convolutions. With `towers_per_level`, each level has its own
    towers, as a BatchNorm that keeps statistics for each leaves them.
    """

    family: Literal["retinanet"] = "retinanet"
    backbone: StagedBackbone = ResNet()
    neck: FPN
    anchors: Anchors
    tower: tuple[PositiveInt, ...] = (256, 256, 256, 256)
    coder: BoxCoder = BoxCoder()
    top_k: PositiveInt = 1000
    class_norm: Norm | None = None
    box_norm: Norm | None = None
    towers_per_level: bool = False

    @property
    def name(self) -> str:
        return "RetinaNet"

    @property
    def defers_box_tower(self) -> bool:
        """Whether it is one chain of plain convolutions, which can run at a few cells alone."""
        return is_folded(self.box_norm) and not self.towers_per_level


class SSD(Family):
    """SSD300 on VGG-16. `top_k` caps the (anchor, class) pairs of each level."""

    family: Literal["ssd"] = "ssd"
    backbone: SsdVgg = SsdVgg()
    anchors: Anchors
    coder: BoxCoder = BoxCoder(scale=(0.1, 0.1, 0.2, 0.2), cap="both", min_side=0.0)
    top_k: PositiveInt = 1000

    @property
    def name(self) -> str:
        return "SSD300"

    def check_input(self, preprocess: Preprocess) -> None:
        if preprocess.size != Stretch(height=300, width=300):
            raise ObjdetError(
                "that image_size does not fit SSD300, whose layers and anchors fix its input size"
            )


class Yolact(Family):
    """`top_k` caps the anchors of each class; `rescore` is YOLACT++'s mask scoring."""

    family: Literal["yolact"] = "yolact"
    backbone: StagedBackbone = ResNet()
    neck: FPN = FPN(
        first_stage=1, upsample="bilinear", output_relu=True, extra_levels=2, extra_from="output"
    )
    anchors: Anchors
    coder: BoxCoder = BoxCoder(scale=(0.1, 0.1, 0.2, 0.2), cap="none", clip=False)
    top_k: PositiveInt = 200
    prototypes: PositiveInt = 32
    rescore: bool = False

    @property
    def name(self) -> str:
        return "YOLACT++" if self.rescore else "YOLACT"

    @property
    def mask_layout(self) -> MaskLayout:
        return MaskLayout("image")

    @property
    def scores_masks(self) -> bool:
        return self.rescore

    def check_input(self, preprocess: Preprocess) -> None:
        # Five unpadded convolutions of stride 2 need 63 prototype cells, of 4 pixels each.
        if self.rescore and _is_below(preprocess, 249):
            raise ObjdetError("YOLACT++ needs an image_size of 249 or more to score its masks")


class YoloV2(Family):
    """`top_k` caps the (anchor, class) pairs, unless more detections are asked for."""

    family: Literal["yolov2"] = "yolov2"
    backbone: Darknet19 = Darknet19()
    anchors: Anchors
    coder: BoxCoder = BoxCoder(centre="cell", cap="none", clip=False)
    top_k: PositiveInt = 100

    @property
    def name(self) -> str:
        return "YOLOv2"

    def check_input(self, preprocess: Preprocess) -> None:
        if _is_below(preprocess, 32):
            raise ObjdetError("YOLOv2 needs an image_size of 32 or more")


def _is_below(preprocess: Preprocess, side: int) -> bool:
    size = preprocess.size
    return isinstance(size, Stretch) and min(size.height, size.width) < side
