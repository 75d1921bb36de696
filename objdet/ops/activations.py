"""The activations that can follow a layer. The epilogue kernel is their Triton twin."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn import functional as F

Activation = Literal["none", "relu", "leaky_relu", "silu"]
# Darknet's, where PyTorch's default is 0.01.
LEAKY_SLOPE = 0.1


class ActivationRule(NamedTuple):
    """How PyTorch applies one in place, and what oneDNN calls it."""

    apply: Callable[[Tensor], Tensor]
    onednn_name: str
    onednn_scalars: tuple[float, ...] = ()


ACTIVATIONS: dict[Activation, ActivationRule] = {
    "none": ActivationRule(lambda x: x, "none"),
    "relu": ActivationRule(Tensor.relu_, "relu"),
    "leaky_relu": ActivationRule(
        partial(F.leaky_relu_, negative_slope=LEAKY_SLOPE), "leaky_relu", (LEAKY_SLOPE,)
    ),
    "silu": ActivationRule(partial(F.silu, inplace=True), "swish"),
}


def add_and_activate(x: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    """activation(x + residual), overwriting `x`."""
    return ACTIVATIONS[activation].apply(x if residual is None else x.add_(residual))
