"""ResNet, with its ResNeXt and deformable variants.

He et al., 2016; Xie et al., 2017; Dai et al., 2017.
"""

from functools import partial

from torch import Tensor, nn

from objdet import specs
from objdet.nn.backbones.base import STAGE_STRIDES, Backbone
from objdet.nn.layers import Conv, DeformConv
from objdet.nn.pooling import pool_after_relu


class BasicBlock(nn.Module):
    def __init__(self, spec: specs.ResNet, stage: int, index: int, inputs: int) -> None:
        super().__init__()
        outputs = spec.first_stage_channels << stage
        stride = 2 if stage > 0 and index == 0 else 1
        conv = partial(Conv, norm=spec.norm)
        self.conv1 = conv(inputs, outputs, 3, "relu", stride=stride)
        self.conv2 = conv(outputs, outputs, 3, "relu")
        keeps_shape = stride == 1 and inputs == outputs
        self.shortcut = nn.Identity() if keeps_shape else conv(inputs, outputs, 1, stride=stride)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.conv2(self.conv1(x), self.shortcut(x))
        return output


class Bottleneck(nn.Module):
    def __init__(self, spec: specs.ResNet, stage: int, index: int, inputs: int) -> None:
        super().__init__()
        inner = spec.groups * spec.group_width << stage
        outputs = spec.first_stage_channels << stage
        stride = 2 if stage > 0 and index == 0 else 1
        stride1, stride2 = (stride, 1) if spec.stride_in_1x1 else (1, stride)
        conv = partial(Conv, norm=spec.norm)
        self.conv1 = conv(inputs, inner, 1, "relu", stride=stride1)
        self.conv2 = (
            DeformConv(inner, stride2, spec.groups, spec.offset_groups, spec.modulated, spec.norm)
            if index in spec.deformable[stage]
            else conv(inner, inner, 3, "relu", stride=stride2, groups=spec.groups)
        )
        self.conv3 = conv(inner, outputs, 1, "relu")
        self.shortcut = conv(inputs, outputs, 1, stride=stride) if index == 0 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.conv3(self.conv2(self.conv1(x)), self.shortcut(x))
        return output


class ResNet(Backbone):
    def __init__(self, spec: specs.ResNet, first_stage: int) -> None:
        widths = [spec.first_stage_channels << stage for stage in range(4)]
        super().__init__(widths, STAGE_STRIDES, first_stage)
        self.stem = Conv(3, spec.stem_channels, 7, "relu", stride=2, norm=spec.norm)
        self.stages = nn.ModuleList()
        kind = BasicBlock if spec.basic else Bottleneck
        for stage, first_inputs in enumerate([spec.stem_channels, *widths[:-1]]):
            inputs = [first_inputs] + [widths[stage]] * (spec.blocks[stage] - 1)
            blocks = (kind(spec, stage, *block) for block in enumerate(inputs))
            self.stages.append(nn.Sequential(*blocks))

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.run_stages(pool_after_relu(self.stem(images)), self.stages)
