"""What follows a convolution."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from objdet.specs.base import Activation, Spec


class Norm(Spec):
    """A `batch` norm is folded into its convolution as a file loads.

    The others take their statistics from the input: over each of `groups` of channels in a whole
    map, or, in a `layer` norm, over one cell's channels.
    """

    kind: Literal["batch", "group", "layer"]
    groups: PositiveInt = 32
    eps: NonNegativeFloat = 1e-5

    @property
    def title(self) -> str:
        return f"{self.kind.capitalize()}Norm"


def is_folded(norm: Norm | None) -> bool:
    """Whether nothing is left of it at inference."""
    return norm is None or norm.kind == "batch"


class Unit(Spec):
    """A convolution, its norm and its activation.

    With `separable`, a 3 x 3 unit is a depthwise one and then a 1 x 1 one.
    """

    norm: Norm = Norm(kind="batch")
    activation: Activation = "silu"
    separable: bool = False
