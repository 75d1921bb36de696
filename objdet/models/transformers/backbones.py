"""The convolutional backbones of RT-DETR and D-FINE. Each gives a list of NCHW maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.models.transformers.rewrite import Config, Twin
from objdet.models.transformers.tensors import Tensors, Weights
from objdet.nn.layers import Conv
from objdet.nn.pooling import pool_after_relu
from objdet.ops.activations import Activation


class StagedBackbone(nn.Module):
    def __init__(self, stem: nn.Module, stages: Sequence[nn.Module], config: Config) -> None:
        super().__init__()
        self.taps = config["out_indices"]
        self.stages = nn.ModuleList([stem, *stages])

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = []
        for index, stage in enumerate(self.stages):
            x = stage(x)
            if index in self.taps:
                outputs.append(x)
        return outputs


def _folded(tensors: Tensors) -> Weights:
    return tensors.folded("convolution", "normalization")


class _DeepStem(nn.Module):
    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        first, *others = map(_folded, tensors.each("embedder"))
        self.convs = nn.Sequential(first.conv("relu", 2), *(part.conv("relu") for part in others))

    def forward(self, images: Tensor) -> Tensor:
        return pool_after_relu(self.convs(images))


class _ResidualBlock(Twin):
    twin_of = "ResNet(Basic|BottleNeck)Layer"

    def __init__(self, tensors: Tensors, stride: int) -> None:
        super().__init__()
        *inner, last = map(_folded, tensors.each("layer"))
        strides = [1] * (len(inner) - 1) + [stride]
        self.inner = nn.Sequential(
            *(part.conv("relu", s) for part, s in zip(inner, strides, strict=True))
        )
        self.last = last.conv("relu")
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(nn.AvgPool2d(2), _folded(tensors / "shortcut.1").conv())
        elif tensors.has("shortcut"):
            self.shortcut = _folded(tensors / "shortcut").conv()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.last(self.inner(x), self.shortcut(x))
        return output


def resnet_d(tensors: Tensors, config: Config) -> StagedBackbone:
    """He et al., 2019, "Bag of Tricks": a stem of three convolutions, and pooled shortcuts."""
    stages = [
        nn.Sequential(
            *(
                _ResidualBlock(block, stride=2 if number > 0 and index == 0 else 1)
                for index, block in enumerate(stage.each("layers"))
            )
        )
        for number, stage in enumerate(tensors.each("encoder.stages"))
    ]
    return StagedBackbone(_DeepStem(tensors / "embedder"), stages, config)


class _ShiftedConv(nn.Module):
    """A convolution and ReLU, then a learnt scale and shift. The scale's size is in the weights."""

    def __init__(self, conv: Conv, is_negated: bool, shift: float) -> None:
        super().__init__()
        self.conv, self.is_negated, self.shift = conv, is_negated, shift

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.conv(x)
        return (output.neg_() if self.is_negated else output).add_(self.shift)


def _hg_conv(
    tensors: Tensors, activation: Activation = "relu", stride: int = 1, depthwise: bool = False
) -> nn.Module:
    weights = _folded(tensors)
    if not tensors.has("lab.scale"):
        return weights.conv(activation, stride, depthwise)
    scale = tensors["lab.scale"]
    conv = weights.scaled(scale.abs()).conv(activation, stride, depthwise)
    return _ShiftedConv(conv, bool(scale < 0), float(tensors["lab.bias"]))


class _HgStem(nn.Module):
    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.first = _hg_conv(tensors / "stem1", stride=2)
        self.narrow, self.widen = _hg_conv(tensors / "stem2a"), _hg_conv(tensors / "stem2b")
        self.last = nn.Sequential(
            _hg_conv(tensors / "stem3", stride=2), _hg_conv(tensors / "stem4")
        )

    def forward(self, images: Tensor) -> Tensor:
        x = F.pad(self.first(images), (0, 1, 0, 1))
        branch = self.widen(F.pad(self.narrow(x), (0, 1, 0, 1)))
        # A 2 x 2 maximum. PyTorch's pooling also finds where each one is, which is far slower.
        rows = torch.maximum(x[:, :, 1:], x[:, :, :-1])
        pooled = torch.maximum(rows[..., 1:], rows[..., :-1])
        output: Tensor = self.last(torch.cat([pooled, branch], dim=1))
        return output


class _HgBlock(Twin):
    """A chain of convolutions, all of whose outputs are joined."""

    twin_of = "HGNetV2BasicLayer"

    def __init__(self, tensors: Tensors, is_residual: bool) -> None:
        super().__init__()
        self.is_residual = is_residual
        self.chain = nn.ModuleList(
            nn.Sequential(
                _hg_conv(link / "conv1", "none"), _hg_conv(link / "conv2", depthwise=True)
            )
            if link.has("conv1")
            else _hg_conv(link)
            for link in tensors.each("layers")
        )
        self.join = nn.Sequential(*map(_hg_conv, tensors.each("aggregation")))

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for link in self.chain:
            maps.append(link(maps[-1]))
        joined: Tensor = self.join(torch.cat(maps, dim=1))
        return joined.add_(x) if self.is_residual else joined


def hgnet(tensors: Tensors, config: Config) -> StagedBackbone:
    """PaddlePaddle's HGNetV2."""
    stages = []
    for stage in tensors.each("encoder.stages"):
        layers = nn.Sequential()
        if stage.has("downsample"):
            layers.append(_hg_conv(stage / "downsample", "none", stride=2, depthwise=True))
        layers.extend(_HgBlock(block, at > 0) for at, block in enumerate(stage.each("blocks")))
        stages.append(layers)
    return StagedBackbone(_HgStem(tensors / "embedder"), stages, config)


BACKBONES = {"hgnet_v2": hgnet, "rt_detr_resnet": resnet_d}
