"""The layers of RTMDet's backbone and neck: cross stage partial ones (Wang et al., 2020)."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.nn.layers import Conv
from objdet.specs import Unit


def unit(spec: Unit, inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    def conv(outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> Conv:
        return Conv(
            inputs, outputs, kernel, spec.activation, stride=stride, groups=groups, norm=spec.norm
        )

    if kernel == 1 or not spec.separable:
        return conv(outputs, kernel, stride)
    depthwise = conv(inputs, kernel, stride, groups=inputs)
    return nn.Sequential(OrderedDict(depthwise=depthwise, pointwise=conv(outputs, 1)))


class _Block(nn.Module):
    def __init__(self, spec: Unit, width: int, residual: bool) -> None:
        super().__init__()
        self.residual = residual
        self.conv1 = unit(spec, width, width, 3)
        self.conv2 = unit(spec.replace(separable=True), width, width, 5)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.conv2(self.conv1(x))
        return branch.add_(x) if self.residual else branch


class CspLayer(nn.Module):
    """Of two branches, only the main one passes through the blocks.

    With `attention`, each channel of the joined branches is weighed by what the whole map holds.
    """

    def __init__(
        self,
        spec: Unit,
        inputs: int,
        outputs: int,
        blocks: int,
        expand_ratio: float,
        *,
        residual: bool = False,
        attention: bool = False,
    ) -> None:
        super().__init__()
        width = max(1, int(outputs * expand_ratio))
        self.main, self.short = unit(spec, inputs, width, 1), unit(spec, inputs, width, 1)
        self.blocks = nn.Sequential(*(_Block(spec, width, residual) for _ in range(blocks)))
        self.attention = Conv(2 * width, 2 * width, 1) if attention else None
        self.final = unit(spec, 2 * width, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([self.blocks(self.main(x)), self.short(x)], dim=1)
        if self.attention is not None:
            x = x.mul_(F.hardsigmoid(self.attention(x.mean((2, 3), keepdim=True))))
        output: Tensor = self.final(x)
        return output
