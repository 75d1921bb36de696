"""What loading produces and saving stores."""

from dataclasses import dataclass

from torch import Tensor

from objdet.specs import ModelSpec


@dataclass(frozen=True)
class ModelParts:
    """A model as data. `weights` are under objdet's own keys, in fp32."""

    name: str
    spec: ModelSpec
    weights: dict[str, Tensor]
    labels: tuple[str, ...]
