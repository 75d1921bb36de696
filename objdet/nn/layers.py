"""Layers. BatchNorm is already folded into them, and they start without data."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.errors import ObjdetError
from objdet.ops.activations import Activation, add_and_activate
from objdet.ops.sampling import deformed_patches
from objdet.specs.layers import Norm, is_folded


class ClassRows(NamedTuple):
    """Says that a layer's outputs are `groups` x classes x `fields`.

    With `background`, each group ends in the unused classes and a background row. With `unused`,
    it ends in those classes alone.
    """

    groups: int = 1
    fields: int = 1
    background: bool = False
    unused: bool = False


class Layer(nn.Module):
    """A weight and a bias. A `precise` layer stays in fp32 whatever the model runs in."""

    weight: Tensor
    bias: Tensor

    def __init__(self, *shape: int, bias: bool = True, precise: bool = False) -> None:
        super().__init__()
        self.precise = precise
        self.class_rows: ClassRows | None = None
        self.original_shape = shape
        self.register_buffer("weight", torch.empty(shape, device="meta"))
        self.register_buffer("bias", torch.empty(shape[0], device="meta") if bias else None)

    def from_original(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Rearrange tensors of the `original_shape`, which torch's own layer would hold."""
        return weight, bias

    def per_class(
        self, groups: int = 1, fields: int = 1, background: bool = False, unused: bool = False
    ) -> Self:
        """Mark the outputs as `ClassRows`, so that a converter can move and drop classes."""
        self.class_rows = ClassRows(groups, fields, background, unused)
        return self


class Affine(Layer):
    """A convolution or a linear map, with what follows it. A runtime may set `fused` to do both.

    A layer is not `fusable` if its owner reads the weight, which fusing would repack.
    """

    fusable = True

    def __init__(self, *shape: int, activation: Activation, precise: bool = False) -> None:
        super().__init__(*shape, precise=precise)
        self.activation = activation
        self.fused: Callable[[Tensor, Tensor | None], Tensor] | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """activation(layer(x) + residual). The residual may be overwritten."""
        x = x.to(self.bias.dtype)
        if self.fused is not None:
            return self.fused(x, residual)
        return add_and_activate(self.apply_weight(x, self.bias), residual, self.activation)

    def apply_weight(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.weight, bias)


class Linear(Affine):
    def __init__(
        self, inputs: int, outputs: int, activation: Activation = "none", precise: bool = False
    ) -> None:
        super().__init__(outputs, inputs, activation=activation, precise=precise)


class MapLinear(Linear):
    """A linear layer over a flattened map, whose original reads the map channel by channel."""

    def __init__(self, channels: int, side: int, outputs: int) -> None:
        super().__init__(channels * side * side, outputs, "relu")
        self.channels = channels

    def from_original(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight.unflatten(1, (self.channels, -1)).transpose(1, 2).flatten(1), bias


class MapNorm(Layer):
    """A GroupNorm or a LayerNorm on NCHW maps, with the sum and the activation that follow it."""

    def __init__(self, channels: int, spec: Norm, activation: Activation) -> None:
        super().__init__(channels)
        if spec.kind == "group" and channels % spec.groups:
            raise ObjdetError(f"GroupNorm's {spec.groups} groups do not divide {channels} channels")
        self.spec, self.activation = spec, activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        arguments = self.weight, self.bias, self.spec.eps
        if self.spec.kind == "group":
            if x.is_cpu and x.dtype == torch.float32:
                x = x.contiguous()  # With the channels last, its sums lose three digits.
            # F.group_norm would refuse a group of a single value.
            x = nchw(nhwc(torch.group_norm(x, self.spec.groups, *arguments)).contiguous())
        else:
            x = nchw(F.layer_norm(nhwc(x), self.original_shape, *arguments))
        return add_and_activate(x, residual, self.activation)


class Conv(Affine):
    """By default, padding keeps the size.

    A `norm` that cannot be folded is a layer of its own, which takes over the sum and activation.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        activation: Activation = "none",
        *,
        stride: int = 1,
        padding: int | None = None,
        dilation: int = 1,
        groups: int = 1,
        precise: bool = False,
        norm: Norm | None = None,
    ) -> None:
        shape = outputs, inputs // groups, kernel, kernel
        own = MapNorm(outputs, norm, activation) if norm and not is_folded(norm) else None
        super().__init__(*shape, activation="none" if own else activation, precise=precise)
        self.norm = own
        self.stride, self.dilation, self.groups = stride, dilation, groups
        self.padding = dilation * (kernel // 2) if padding is None else padding

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.norm is None:
            return super().forward(x, residual)
        normalised: Tensor = self.norm(super().forward(x), residual)
        return normalised

    def apply_weight(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(x, self.weight, bias, self.stride, self.padding, self.dilation, self.groups)


class Deconv(Conv):
    """A 2 x 2 transposed convolution of stride 2, as one that gives each cell its four pixels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, 4 * outputs, 1, "relu")
        self.original_shape = (inputs, outputs, 2, 2)

    def from_original(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight.permute(2, 3, 1, 0).reshape(self.weight.shape), bias.repeat(4)


class DeformConv(Conv):
    """A deformable 3 x 3 convolution and ReLU. A runtime may replace `sample` by its kernel."""

    def __init__(
        self,
        channels: int,
        stride: int,
        groups: int,
        offset_groups: int,
        modulated: bool,
        norm: Norm | None = None,
    ) -> None:
        super().__init__(
            channels, channels, 3, "relu", stride=3, padding=0, groups=groups, norm=norm
        )
        self.offset_groups = offset_groups
        self.offsets = Conv(channels, offset_groups * (27 if modulated else 18), 3, stride=stride)
        self.sample: Callable[[Tensor, Tensor, int, int], Tensor] = deformed_patches

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        patches = self.sample(x, self.offsets(x), self.offsets.stride, self.offset_groups)
        return super().forward(patches, residual)


class LayerNorm(Layer):
    def __init__(self, width: int, eps: float = 1e-5, precise: bool = True) -> None:
        super().__init__(width, precise=precise)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.original_shape, self.weight, self.bias, self.eps)


class BatchNorm(NamedTuple):
    """A norm's tensors, to be folded into the convolution before it."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    eps: float

    @property
    def gain(self) -> Tensor:
        return self.weight / (self.variance + self.eps).sqrt()

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        gain = self.gain
        return weight * gain[:, None, None, None], bias * gain + (self.bias - self.mean * gain)


def conv_stack(inputs: int, widths: Sequence[int], norm: Norm | None = None) -> nn.Sequential:
    """3 x 3 convolutions, each with its ReLU."""
    pairs = pairwise([inputs, *widths])
    return nn.Sequential(*(Conv(*pair, 3, "relu", norm=norm) for pair in pairs))


def magnitude(x: Tensor) -> float:
    """The largest absolute value, or NaN."""
    low, high = x.aminmax()
    return float(torch.maximum(-low, high))


def nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)
