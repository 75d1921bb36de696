"""Backbones. `objdet.nn.backbones` builds each `kind`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from objdet.specs.base import Spec


class Backbone(Spec):
    @property
    def title(self) -> str:
        """Its name as the field writes it."""
        raise NotImplementedError

    @property
    def depth(self) -> int:
        """How many blocks its fields ask for. Each has at least one tensor."""
        return 0

    @property
    def suits_openvino(self) -> bool:
        return True


class ResNet(Backbone):
    """A bottleneck ResNet or ResNeXt. `deformable` lists each stage's deformable blocks."""

    kind: Literal["resnet"] = "resnet"
    blocks: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (3, 4, 6, 3)
    groups: PositiveInt = 1
    group_width: PositiveInt = 64
    stem_channels: PositiveInt = 64
    first_stage_channels: PositiveInt = 256
    stride_in_1x1: bool = False
    deformable: tuple[tuple[int, ...], ...] = ((), (), (), ())
    modulated: bool = False
    offset_groups: PositiveInt = 1

    @property
    def title(self) -> str:
        layers = 3 * sum(self.blocks) + 2
        name = f"ResNet-{layers}"
        if self.groups > 1:
            name = f"ResNeXt-{layers} {self.groups}x{self.group_width}d"
        if self.stride_in_1x1:
            name += ", strided in the 1x1 convolutions"
        if deformable := sum(map(len, self.deformable)):
            name += f", {deformable} {'modulated ' if self.modulated else ''}deformable blocks"
        return name

    @property
    def depth(self) -> int:
        return sum(self.blocks)

    @property
    def suits_openvino(self) -> bool:
        """Its deformable sampling is slower than PyTorch's."""
        return not any(self.deformable)


class Darknet19(Backbone):
    kind: Literal["darknet19"] = "darknet19"

    @property
    def title(self) -> str:
        return "DarkNet-19"


class Darknet53(Backbone):
    kind: Literal["darknet53"] = "darknet53"

    @property
    def title(self) -> str:
        return "Darknet-53"


class SsdVgg(Backbone):
    """VGG-16 with SSD300's extra layers."""

    kind: Literal["ssd_vgg"] = "ssd_vgg"

    @property
    def title(self) -> str:
        return "VGG-16"


# Those whose stages have the strides 4, 8, 16 and 32, and so can carry an FPN.
StagedBackbone = Annotated[ResNet | Darknet53, Field(discriminator="kind")]
