"""SSD300 (Liu et al., 2016, "SSD: Single Shot MultiBox Detector")."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from objdet import specs
from objdet.models.base import Network, Output, Request, max_of
from objdet.models.dense import DenseDecoder
from objdet.nn.backbones import build_backbone
from objdet.nn.heads import Computed, PerAnchor, by_anchor
from objdet.nn.layers import Conv, nchw, nhwc
from objdet.nn.stages import Stage
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid, Grid


class BodyMaps(NamedTuple):
    logits: list[Tensor]
    deltas: list[Tensor]


class Body(Stage):
    """The backbone, and a head of two convolutions on each of its maps."""

    input_shapes = ((-1, 300, 300, 3),)
    named_outputs = BodyMaps

    def __init__(self, spec: specs.SSD, per_cell: Sequence[int], softmax_width: int) -> None:
        super().__init__()
        self.backbone = build_backbone(spec.backbone)
        levels = list(zip(self.backbone.channels, per_cell, strict=True))
        self.classifiers = nn.ModuleList(
            Conv(inputs, anchors * softmax_width, 3).per_class(anchors, background=True)
            for inputs, anchors in levels
        )
        self.deltas = nn.ModuleList(
            Conv(inputs, anchors * 4, 3, precise=True) for inputs, anchors in levels
        )

    def forward(self, images: Tensor) -> BodyMaps:
        levels = self.backbone(nchw(images))
        return BodyMaps(
            [nhwc(conv(level)) for conv, level in zip(self.classifiers, levels, strict=True)],
            [nhwc(conv(level)) for conv, level in zip(self.deltas, levels, strict=True)],
        )


class SsdHeads(NamedTuple):
    """`logits` has a [batch, anchors, softmax width] table for each level, the background last."""

    grid: Grid
    logits: list[Tensor]
    deltas: PerAnchor


class SSD(Network):
    def __init__(self, spec: specs.SSD, model: specs.ModelSpec) -> None:
        super().__init__(model)
        self.anchors = AnchorGrid(spec.anchors)
        self.body = Body(spec, self.anchors.per_cell, self.softmax_width)
        self.decoder = DenseDecoder(spec.coder, spec.top_k)

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> SsdHeads:
        maps = self.body(images)
        logits = [by_anchor([level], self.softmax_width) for level in maps.logits]
        deltas = Computed(by_anchor(maps.deltas, 4))
        return SsdHeads(self.anchors(images, maps.logits), logits, deltas)

    def decode(self, heads: SsdHeads, request: Request, limit: int, ops: Ops) -> Output:
        scores = [level.float().softmax(-1)[..., : self.classes] for level in heads.logits]
        found, deltas = self.decoder(scores, heads.deltas, heads.grid, request, limit, ops)
        largest = max_of(*heads.logits, deltas.abs())
        return Output(largest, found.boxes, found.scores, found.classes)
