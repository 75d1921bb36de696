"""The feature pyramid (Lin et al., 2017, "Feature Pyramid Networks for Object Detection")."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.nn.layers import Conv
from objdet.ops.activations import Activation


class FPN(nn.Module):
    """Maps a backbone's NCHW stages to the pyramid's levels, finest first."""

    def __init__(self, spec: specs.FPN, channels: Sequence[int]) -> None:
        super().__init__()
        self.spec = spec
        width, norm = spec.channels, spec.norm
        lateral_norm = norm if spec.lateral_norm else None
        extra_norm = norm if spec.extra_norm else None
        activation: Activation = "relu" if spec.output_relu else "none"
        self.laterals = nn.ModuleList(
            Conv(inputs, width, 1, norm=lateral_norm) for inputs in channels
        )
        self.outputs = nn.ModuleList(Conv(width, width, 3, activation, norm=norm) for _ in channels)
        self.extras = nn.ModuleList()
        if spec.extra_from != "subsample":
            inputs = channels[-1] if spec.extra_from == "backbone" else width
            for index in range(spec.extra_levels):
                self.extras.append(
                    Conv(width if index else inputs, width, 3, stride=2, norm=extra_norm)
                )

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        top = merged = self.laterals[-1](stages[-1])
        levels = [self.outputs[-1](merged)]
        for index in reversed(range(len(stages) - 1)):
            above = F.interpolate(merged, size=stages[index].shape[2:], mode=self.spec.upsample)
            merged = self.laterals[index](stages[index], above)
            if self.spec.fuse == "mean":
                merged = merged.mul_(0.5)
            levels.insert(0, self.outputs[index](merged))

        x = {"backbone": stages[-1], "lateral": top}.get(self.spec.extra_from, levels[-1])
        for index in range(self.spec.extra_levels):
            if self.spec.extra_from == "subsample":
                x = F.max_pool2d(x, 1, stride=2)
            else:
                x = self.extras[index](x.relu() if index and self.spec.extra_relu else x)
            levels.append(x)
        return levels
