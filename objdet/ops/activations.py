"""The activations that can follow a layer."""

from typing import Literal

Activation = Literal["none", "relu", "leaky_relu"]
LEAKY_SLOPE = 0.1
