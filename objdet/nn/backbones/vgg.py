"""VGG-16 (Simonyan and Zisserman, 2015) as SSD300 extends it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.nn.backbones.base import Backbone
from objdet.nn.layers import Conv, Layer, conv_stack


class L2Norm(Layer):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, bias=False, precise=True)

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        length: Tensor = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        return x / (length + 1e-10) * self.weight[:, None, None]


class SsdVgg(Backbone):
    """Returns six maps, of sides 38, 19, 10, 5, 3 and 1."""

    def __init__(self, spec: specs.SsdVgg, first_stage: int) -> None:
        super().__init__([512, 1024, 512, 256, 256, 256], [8, 16, 32, 64, 100, 300], first_stage)
        stages = [(3, 64, 2), (64, 128, 2), (128, 256, 3), (256, 512, 3), (512, 512, 3)]
        self.stages = nn.ModuleList(
            conv_stack(inputs, [width] * depth) for inputs, width, depth in stages
        )
        self.fc6 = Conv(512, 1024, 3, "relu", dilation=6)
        self.fc7 = Conv(1024, 1024, 1, "relu")
        self.norm = L2Norm(512)
        self.extras = nn.ModuleList(
            nn.Sequential(
                Conv(inputs, outputs // 2, 1, "relu"),
                Conv(outputs // 2, outputs, 3, "relu", stride=stride, padding=stride - 1),
            )
            for inputs, outputs, stride in zip(
                self.channels[1:-1], self.channels[2:], [2, 2, 1, 1], strict=True
            )
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.stages[0](images)
        for stage in self.stages[1:]:
            previous, x = x, stage(F.max_pool2d(x, 2, ceil_mode=True))
        maps = [self.norm(previous), self.fc7(self.fc6(F.max_pool2d(x, 3, stride=1, padding=1)))]
        for extra in self.extras:
            maps.append(extra(maps[-1]))
        return maps
