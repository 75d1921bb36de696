"""Backbones. `objdet.nn.backbones` builds each `kind`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from objdet.specs.base import Activation, Spec
from objdet.specs.layers import Norm, Unit

EachStage = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]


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
    def finest_stride(self) -> int:
        """Of a backbone in stages, the first one's."""
        return 4

    @property
    def suits_openvino(self) -> bool:
        return True


class ResNet(Backbone):
    """A ResNet or ResNeXt. `deformable` lists each stage's deformable blocks.

    Blocks are bottlenecks, or `basic`: two 3 x 3 convolutions. Without a `norm` it has BatchNorm.
    """

    kind: Literal["resnet"] = "resnet"
    blocks: EachStage = (3, 4, 6, 3)
    groups: PositiveInt = 1
    group_width: PositiveInt = 64
    stem_channels: PositiveInt = 64
    first_stage_channels: PositiveInt = 256
    stride_in_1x1: bool = False
    deformable: tuple[tuple[int, ...], ...] = ((), (), (), ())
    modulated: bool = False
    offset_groups: PositiveInt = 1
    basic: bool = False
    norm: Norm | None = None

    @property
    def title(self) -> str:
        layers = (2 if self.basic else 3) * sum(self.blocks) + 2
        name = f"ResNet-{layers}"
        if self.groups > 1:
            name = f"ResNeXt-{layers} {self.groups}x{self.group_width}d"
        if self.stride_in_1x1:
            name += ", strided in the 1x1 convolutions"
        if deformable := sum(map(len, self.deformable)):
            name += f", {deformable} {'modulated ' if self.modulated else ''}deformable blocks"
        return f"{name}, with {self.norm.title}" if self.norm else name

    @property
    def depth(self) -> int:
        return sum(self.blocks)

    @property
    def suits_openvino(self) -> bool:
        """Its deformable sampling is slower than PyTorch's."""
        return not any(self.deformable)


class Swin(Backbone):
    """A Swin Transformer. `channels` is the first stage's width, which each later one doubles.

    `scale` multiplies the attention logits, in place of 1 / sqrt(a head's width). Without
    `patch_norm`, no norm goes with the embedding or the merging of patches.
    """

    kind: Literal["swin"] = "swin"
    channels: PositiveInt = 96
    blocks: EachStage = (2, 2, 6, 2)
    heads: EachStage = (3, 6, 12, 24)
    window: PositiveInt = 7
    patch: PositiveInt = 4
    mlp_ratio: PositiveFloat = 4.0
    qkv_bias: bool = True
    scale: PositiveFloat | None = None
    patch_norm: bool = True
    activation: Activation = "gelu"
    eps: PositiveFloat = 1e-5

    @model_validator(mode="after")
    def _heads_divide_the_channels(self) -> Self:
        if any((self.channels << stage) % heads for stage, heads in enumerate(self.heads)):
            raise ValueError("each stage's heads must divide its channels")
        return self

    @property
    def title(self) -> str:
        sizes = {(96, 12): "-T", (96, 24): "-S", (128, 24): "-B", (192, 24): "-L"}
        size = sizes.get((self.channels, self.depth))
        size = size or f" of {self.depth} blocks and {self.channels} channels"
        return f"Swin{size}, in windows of {self.window}"

    @property
    def depth(self) -> int:
        return sum(self.blocks)

    @property
    def finest_stride(self) -> int:
        return self.patch


class CspNext(Backbone):
    """RTMDet's. Each stage halves the map, and has a CSP layer of `blocks`.

    A layer's branches have `expand_ratio` of its channels, and `attention` weighs their channels.
    The last stage also joins max pools of the sides `pool_kernels`, and has no residual sums.
    """

    kind: Literal["cspnext"] = "cspnext"
    stem_channels: Annotated[int, Field(ge=2)] = 64
    channels: tuple[PositiveInt, ...] = (128, 256, 512, 1024)
    blocks: tuple[PositiveInt, ...] = (3, 6, 6, 3)
    expand_ratio: PositiveFloat = 0.5
    attention: bool = True
    pool_kernels: tuple[PositiveInt, ...] = (5, 9, 13)
    unit: Unit = Unit()

    @property
    def title(self) -> str:
        widths = ", ".join(map(str, self.channels))
        return f"{'depthwise ' * self.unit.separable}CSPNeXt of {self.depth} blocks ({widths} wide)"

    @property
    def depth(self) -> int:
        return sum(self.blocks)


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


# Those with four stages, each of twice the stride of the last, which can carry an FPN.
StagedBackbone = Annotated[ResNet | Darknet53 | Swin, Field(discriminator="kind")]
