"""Darknet-19 and Darknet-53."""

from torch import Tensor, nn
from torch.nn import functional as F

from objdet.nn.layers import Conv


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Conv:
    return Conv(inputs, outputs, kernel, "leaky_relu", stride=stride)


class Darknet19(nn.Module):
    """Returns one map of stride 32."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        for stage, squeezes in enumerate([0, 0, 1, 1, 2, 2]):
            width = 32 << stage
            units = [unit(width // 2 if stage else 3, width, 3)]
            for _ in range(squeezes):
                units += [unit(width, width // 2, 1), unit(width // 2, width, 3)]
            self.stages.append(nn.Sequential(*units))

    def forward(self, x: Tensor) -> Tensor:
        for index, stage in enumerate(self.stages):
            x = stage(F.max_pool2d(x, 2) if index else x)
        return x


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = unit(width, width // 2, 1)
        self.conv2 = unit(width // 2, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.conv2(self.conv1(x))
        return branch.add_(x)


class Darknet53(nn.Module):
    """Returns the outputs of the stages from `first_stage` on, counted from stride 4."""

    def __init__(self, first_stage: int) -> None:
        super().__init__()
        self.channels = [128, 256, 512, 1024][first_stage:]
        self.stem = unit(3, 32, 3)
        self.stages = nn.ModuleList(
            nn.Sequential(
                unit(32 << stage, 64 << stage, 3, stride=2),
                *(_Residual(64 << stage) for _ in range(blocks)),
            )
            for stage, blocks in enumerate([1, 2, 8, 8, 4])
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = [self.stem(images)]
        for stage in self.stages:
            outputs = [*outputs, stage(outputs[-1])][-len(self.channels) :]
        return outputs
