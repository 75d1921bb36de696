"""CSPNeXt, the backbone of RTMDet (Lyu et al., 2022)."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.nn.backbones.base import Backbone
from objdet.nn.csp import CspLayer, unit


class PyramidPooling(nn.Module):
    """Joins a map with its max pools of several sides."""

    def __init__(self, spec: specs.CspNext, channels: int) -> None:
        super().__init__()
        self.kernels, width = spec.pool_kernels, channels // 2
        self.conv1 = unit(spec.unit, channels, width, 1)
        self.conv2 = unit(spec.unit, width * (len(self.kernels) + 1), channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        # A wide pool is a narrow one of the last, which is far less work.
        pooled, reached = {1: self.conv1(x)}, 1
        for kernel in sorted(self.kernels):
            step = kernel - reached + 1
            pooled[kernel], reached = F.max_pool2d(pooled[reached], step, 1, step // 2), kernel
        output: Tensor = self.conv2(torch.cat([pooled[side] for side in (1, *self.kernels)], dim=1))
        return output


def _stage(spec: specs.CspNext, index: int) -> nn.Sequential:
    inputs, width = (spec.stem_channels, *spec.channels)[index : index + 2]
    is_last = index == len(spec.channels) - 1
    layers = OrderedDict(downsample=unit(spec.unit, inputs, width, 3, stride=2))
    if is_last:
        layers["pooling"] = PyramidPooling(spec, width)
    layers["csp"] = CspLayer(
        spec.unit,
        width,
        width,
        spec.blocks[index],
        spec.expand_ratio,
        residual=not is_last,
        attention=spec.attention,
    )
    return nn.Sequential(layers)


class CspNext(Backbone):
    def __init__(self, spec: specs.CspNext, first_stage: int) -> None:
        stages = range(len(spec.channels))
        super().__init__(spec.channels, [4 << stage for stage in stages], first_stage)
        plain, half = spec.unit.replace(separable=False), spec.stem_channels // 2
        self.stem = nn.Sequential(
            unit(plain, 3, half, 3, stride=2),
            unit(plain, half, half, 3),
            unit(plain, half, spec.stem_channels, 3),
        )
        self.stages = nn.ModuleList(_stage(spec, stage) for stage in stages)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.run_stages(self.stem(images), self.stages)
