"""Darknet-19 and Darknet-53 (Redmon and Farhadi, 2017 and 2018)."""

from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.nn.backbones.base import STAGE_STRIDES, Backbone
from objdet.nn.layers import Conv


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Conv:
    return Conv(inputs, outputs, kernel, "leaky_relu", stride=stride)


class Darknet19(Backbone):
    """Returns one map of stride 32."""

    def __init__(self, spec: specs.Darknet19, first_stage: int) -> None:
        super().__init__([1024], [32], first_stage)
        self.stages = nn.ModuleList()
        for stage, squeezes in enumerate([0, 0, 1, 1, 2, 2]):
            width = 32 << stage
            units = [unit(width // 2 if stage else 3, width, 3)]
            for _ in range(squeezes):
                units += [unit(width, width // 2, 1), unit(width // 2, width, 3)]
            self.stages.append(nn.Sequential(*units))

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.stages[0](images)
        for stage in self.stages[1:]:
            x = stage(F.max_pool2d(x, 2))
        return [x]


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = unit(width, width // 2, 1)
        self.conv2 = unit(width // 2, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.conv2(self.conv1(x))
        return branch.add_(x)


class Darknet53(Backbone):
    def __init__(self, spec: specs.Darknet53, first_stage: int) -> None:
        super().__init__([128, 256, 512, 1024], STAGE_STRIDES, first_stage)
        self.stem = unit(3, 32, 3)
        self.stages = nn.ModuleList(
            nn.Sequential(
                unit(32 << stage, 64 << stage, 3, stride=2),
                *(_Residual(64 << stage) for _ in range(blocks)),
            )
            for stage, blocks in enumerate([1, 2, 8, 8, 4])
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        # The first stage has stride 2, and is never returned.
        return self.run_stages(self.stages[0](self.stem(images)), self.stages[1:])
