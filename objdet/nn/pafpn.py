"""RTMDet's neck: a feature pyramid with a second path, upwards (Liu et al., 2018)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.nn.csp import CspLayer, unit


class PAFPN(nn.Module):
    """Maps a backbone's NCHW stages to as many levels, finest first."""

    def __init__(self, spec: specs.PAFPN, channels: Sequence[int]) -> None:
        super().__init__()
        self.upsample = spec.upsample

        def join(inputs: int, outputs: int) -> CspLayer:
            return CspLayer(spec.unit, 2 * inputs, outputs, spec.blocks, spec.expand_ratio)

        upwards = list(pairwise(channels))
        downwards = upwards[::-1]
        self.reducers = nn.ModuleList(unit(spec.unit, up, low, 1) for low, up in downwards)
        self.top_down = nn.ModuleList(join(low, low) for low, _ in downwards)
        self.downsamplers = nn.ModuleList(unit(spec.unit, low, low, 3, 2) for low, _ in upwards)
        self.bottom_up = nn.ModuleList(join(low, up) for low, up in upwards)
        self.outputs = nn.ModuleList(unit(spec.unit, width, spec.channels, 3) for width in channels)

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        x, reduced = stages[-1], []
        for reduce, join, below in zip(self.reducers, self.top_down, stages[-2::-1], strict=True):
            reduced.append(reduce(x))
            above = F.interpolate(reduced[-1], size=below.shape[2:], mode=self.upsample)
            x = join(torch.cat([above, below], dim=1))
        levels = [x]
        for downsample, join in zip(self.downsamplers, self.bottom_up, strict=True):
            levels.append(join(torch.cat([downsample(levels[-1]), reduced.pop()], dim=1)))
        return [output(level) for output, level in zip(self.outputs, levels, strict=True)]
