"""objdet's layers, made from the tensors of transformers' modules. None of those is written to."""

from collections.abc import Mapping
from itertools import count, takewhile
from typing import NamedTuple

import torch
from torch import Tensor, nn

from objdet.nn.layers import BatchNorm, Conv, Linear
from objdet.nn.transformer import Norm
from objdet.ops.activations import Activation

# transformers' names for those that objdet's layers have.
ACTIVATION_NAMES: dict[str, Activation] = {
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class Weights(NamedTuple):
    """A linear map or a convolution."""

    weight: Tensor
    bias: Tensor

    @staticmethod
    def joined(*parts: "Weights") -> "Weights":
        """One map that gives the outputs of all."""
        return Weights(*map(torch.cat, zip(*parts, strict=True)))

    def outputs(self, which: slice | Tensor) -> "Weights":
        return Weights(self.weight[which], self.bias[which])

    def scaled(self, gain: Tensor) -> "Weights":
        """With one factor for all outputs, or one for each."""
        return Weights(self.weight * gain.view(-1, *[1] * (self.weight.ndim - 1)), self.bias * gain)

    def after(self, first: "Weights") -> "Weights":
        """Two linear maps, or two 1 x 1 convolutions, as one."""
        matrix = self.weight.flatten(1)
        weight = (matrix @ first.weight.flatten(1)).view(-1, *first.weight.shape[1:])
        return Weights(weight, matrix @ first.bias + self.bias)

    def linear(self, activation: Activation = "none", precise: bool = False) -> Linear:
        weight = self.weight.flatten(1).contiguous()
        layer = Linear(weight.shape[1], len(weight), activation, precise)
        layer.weight, layer.bias = weight, self.bias
        return layer

    def conv(
        self, activation: Activation = "none", stride: int = 1, depthwise: bool = False
    ) -> Conv:
        outputs, inputs, kernel, _ = self.weight.shape
        groups = outputs if depthwise else 1
        shape, padding = (inputs * groups, outputs, kernel), (kernel - 1) // 2
        layer = Conv(*shape, activation, stride=stride, padding=padding, groups=groups)
        layer.weight, layer.bias = self.weight.contiguous(), self.bias
        return layer


class Tensors:
    """The part of a state dict below a module's path. A missing tensor is a `KeyError`."""

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        self.tensors, self.prefix = tensors, prefix

    def __truediv__(self, name: str | int) -> "Tensors":
        return Tensors(self.tensors, f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.prefix + name].float()

    def has(self, name: str | int) -> bool:
        """Whether there is a tensor of this name, or a module with tensors."""
        path = f"{self.prefix}{name}"
        start = f"{path}."
        return path in self.tensors or any(key.startswith(start) for key in self.tensors)

    def each(self, name: str) -> list["Tensors"]:
        """The members of a module list."""
        members = self / name
        return [members / index for index in takewhile(members.has, count())]

    def weights(self, name: str | int) -> Weights:
        weight, bias = self[f"{name}.weight"], f"{name}.bias"
        has_bias = self.prefix + bias in self.tensors
        return Weights(weight, self[bias] if has_bias else weight.new_zeros(len(weight)))

    def folded(self, conv: str | int, norm: str | int, eps: float = 1e-5) -> Weights:
        """A convolution with the BatchNorm after it."""
        names = "weight", "bias", "running_mean", "running_var"
        gain, shift, mean, variance = (self[f"{norm}.{name}"] for name in names)
        return Weights(*BatchNorm(gain, shift, mean, variance, eps).fold(*self.weights(conv)))

    def norm(self, name: str | int, eps: float = 1e-5, precise: bool = True) -> Norm:
        layer = Norm(len(self[f"{name}.weight"]), eps, precise)
        layer.weight, layer.bias = self.weights(name)
        return layer

    def mlp(self, name: str, activation: Activation, precise: bool = False) -> nn.Sequential:
        """Linear layers with the activation between them."""
        module = self / name
        if module.has("fc1"):
            *hidden, last = module.weights("fc1"), module.weights("fc2")
        else:
            layers = module / "layers"
            *hidden, last = map(layers.weights, takewhile(layers.has, count()))
        return nn.Sequential(
            *(weights.linear(activation, precise) for weights in hidden),
            last.linear("none", precise),
        )
