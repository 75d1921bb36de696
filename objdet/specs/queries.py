"""The families that predict from a fixed set of queries."""

import json
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from objdet.specs.backbones import ResNet, StagedBackbone
from objdet.specs.family import Family, MaskLayout


class Detr(Family):
    family: Literal["detr"] = "detr"
    backbone: StagedBackbone = ResNet()
    width: PositiveInt = 256
    heads: PositiveInt = 8
    hidden: PositiveInt = 2048
    layers: PositiveInt = 6
    queries: PositiveInt = 100

    @property
    def uses_nms(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return "DETR"

    @property
    def depth(self) -> int:
        return super().depth + self.layers


class Transformers(Family):
    """A query-based detector that transformers builds from `config`, the JSON of its settings.

    `outputs` are the logits to report, in the order of the labels. Under a `softmax` a query gives
    one detection, and under a `sigmoid` one for each class.
    """

    family: Literal["transformers"] = "transformers"
    config: str
    outputs: tuple[NonNegativeInt, ...]
    activation: Literal["softmax", "sigmoid"]
    masks: bool = False

    @property
    def uses_nms(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return f"{json.loads(self.config).get('model_type')}, built by transformers"

    @property
    def mask_layout(self) -> MaskLayout | None:
        return MaskLayout("image", 0.0) if self.masks else None
