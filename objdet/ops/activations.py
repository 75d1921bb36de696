"""The activations that can follow a layer. The epilogue kernel is their Triton twin."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from objdet.specs.base import Activation as Activation

# Darknet's, where PyTorch's default is 0.01.
LEAKY_SLOPE = 0.1


class ActivationRule(NamedTuple):
    """How PyTorch applies one, in place where it can, and what oneDNN calls it, if it has it."""

    apply: Callable[[Tensor], Tensor]
    onednn_name: str | None
    onednn_scalars: tuple[float, ...] = ()
    onednn_algorithm: str = ""


ACTIVATIONS: dict[Activation, ActivationRule] = {
    "none": ActivationRule(lambda x: x, "none"),
    "relu": ActivationRule(Tensor.relu_, "relu"),
    "leaky_relu": ActivationRule(
        partial(F.leaky_relu_, negative_slope=LEAKY_SLOPE), "leaky_relu", (LEAKY_SLOPE,)
    ),
    "leaky_relu_0.01": ActivationRule(F.leaky_relu_, "leaky_relu", (0.01,)),
    "relu6": ActivationRule(partial(F.relu6, inplace=True), "hardtanh", (0.0, 6.0)),
    "silu": ActivationRule(partial(F.silu, inplace=True), "swish"),
    "hardswish": ActivationRule(partial(F.hardswish, inplace=True), "hardswish"),
    "mish": ActivationRule(partial(F.mish, inplace=True), None),
    "gelu": ActivationRule(F.gelu, "gelu", onednn_algorithm="none"),
}


def add_and_activate(x: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    """activation(x + residual), overwriting `x`."""
    return ACTIVATIONS[activation].apply(x if residual is None else x.add_(residual))
