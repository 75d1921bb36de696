"""The families that predict from a fixed set of queries."""

import json
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from objdet.specs.backbones import ResNet, StagedBackbone
from objdet.specs.family import Family, MaskLayout

_CONVOLUTIONAL_TYPES = "d_fine", "rt_detr", "rt_detr_v2"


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

    def suits_openvino(self, in_fp32: bool) -> bool:
        return not in_fp32 and self.backbone.suits_openvino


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

    def suits_openvino(self, in_fp32: bool) -> bool:
        is_convolutional = json.loads(self.config).get("model_type") in _CONVOLUTIONAL_TYPES
        return not (in_fp32 and is_convolutional)
