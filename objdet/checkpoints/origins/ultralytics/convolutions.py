"""Ultralytics' convolution, norm and activation, as one layer with its tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from objdet.checkpoints.origins.ultralytics.tree import Module
from objdet.nn.layers import BatchNorm
from objdet.specs.base import Activation
from objdet.specs.graph import Convolution

CONVOLUTIONS = ("Conv", "DWConv", "Conv2d")
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "none",
    "SiLU": "silu",
    "ReLU": "relu",
    "ReLU6": "relu6",
    "Hardswish": "hardswish",
    "Mish": "mish",
    "GELU": "gelu",
}
_LEAKY_RELUS: dict[float, Activation] = {0.1: "leaky_relu", 0.01: "leaky_relu_0.01"}


class Filters(NamedTuple):
    spec: Convolution
    weight: Tensor
    bias: Tensor

    def for_outputs(self, rows: slice | Tensor) -> "Filters":
        """The layer that computes only those output channels."""
        weight = self.weight[rows]
        return Filters(self.spec.replace(outputs=len(weight)), weight, self.bias[rows])

    def for_inputs(self, columns: slice) -> "Filters":
        """The layer that reads only those input channels."""
        weight = self.weight[:, columns]
        return Filters(self.spec.replace(inputs=weight.shape[1]), weight, self.bias)

    def linear_part(self) -> "Filters":
        return Filters(self.spec.replace(activation="none"), self.weight, 0 * self.bias)


def read_filters(module: Module) -> Filters:
    if module.kind not in CONVOLUTIONS:
        module.refuse("stands where a convolution should")
    if module.kind == "Conv2d":
        return _bare(module, "none")
    conv, activation = module.parts("conv act", optional=["bn"])
    if conv.kind != "Conv2d":
        conv.refuse("stands where a Conv2d should")
    filters = _bare(conv, _activation(activation))
    # A file that was saved after fusing has no norms.
    if (norm := module.children.get("bn")) is None:
        return filters
    return Filters(filters.spec, *_norm(norm, len(filters.bias)).fold(*filters[1:]))


def read_chain(module: Module) -> list[Filters]:
    """The convolutions of nested `Sequential`s."""
    if module.kind != "Sequential":
        return [read_filters(module)]
    return [filters for child in module.children.values() for filters in read_chain(child)]


def bias_of(module: Module, outputs: int) -> Tensor:
    return (
        torch.zeros(outputs, dtype=torch.float32)
        if module.find_tensor("bias") is None
        else module.tensor("bias", outputs)
    )


def _bare(conv: Module, activation: Activation) -> Filters:
    conv.parts("")
    conv.require(padding_mode="zeros")
    kernel, groups = conv.side("kernel_size"), conv.get("groups", int)
    weight = conv.tensor("weight", -1, -1, kernel, kernel)
    if groups < 1 or len(weight) % groups:
        conv.refuse(f"has {groups} groups of {len(weight)} filters")
    spec = Convolution(
        inputs=weight.shape[1] * groups,
        outputs=len(weight),
        kernel=kernel,
        stride=conv.side("stride"),
        padding=conv.side("padding"),
        dilation=conv.side("dilation"),
        groups=groups,
        activation=activation,
    )
    return Filters(spec, weight, bias_of(conv, len(weight)))


def _activation(module: Module) -> Activation:
    if module.kind == "LeakyReLU":
        if (slope := module.setting("negative_slope")) not in list(_LEAKY_RELUS):
            module.refuse(f"has the slope {slope!r}")
        return _LEAKY_RELUS[slope]
    if module.kind not in _ACTIVATIONS:
        module.refuse("is an activation")
    module.require(approximate="none")
    return _ACTIVATIONS[module.kind]


def _norm(module: Module, width: int) -> BatchNorm:
    if module.kind not in ("BatchNorm2d", "SyncBatchNorm"):
        module.refuse("is a norm")
    names = "weight", "bias", "running_mean", "running_var"
    weight, bias, mean, variance = (module.tensor(name, width) for name in names)
    norm = BatchNorm(weight, bias, mean, variance, module.get("eps", float))
    if not norm.gain.isfinite().all():
        module.refuse("has a variance of zero or less")
    return norm
