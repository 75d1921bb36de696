"""RetinaNet (Lin et al., 2017, "Focal Loss for Dense Object Detection")."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from objdet import specs
from objdet.models.base import Network, Output, Request, max_of
from objdet.models.dense import DenseDecoder
from objdet.nn.backbones import build_backbone
from objdet.nn.fpn import FPN
from objdet.nn.heads import PerAnchor, Tower, by_anchor
from objdet.nn.layers import Conv, conv_stack, nchw, nhwc
from objdet.nn.stages import Stage
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid, Grid


class BodyMaps(NamedTuple):
    box_inputs: list[Tensor]
    logits: list[Tensor]


def _tower(spec: specs.RetinaNet, norm: specs.Norm | None) -> nn.Module:
    """One stack of convolutions, or a list of one for each level."""
    count = len(spec.anchors.strides) if spec.towers_per_level else 1
    stacks = [conv_stack(spec.neck.channels, spec.tower, norm) for _ in range(count)]
    return nn.ModuleList(stacks) if spec.towers_per_level else stacks[0]


def _on_each_level(tower: nn.Module, levels: list[Tensor]) -> Iterator[Tensor]:
    for index, level in enumerate(levels):
        yield (tower[index] if isinstance(tower, nn.ModuleList) else tower)(level)


class Body(Stage):
    """The backbone, the neck, the class branch, and a box tower that must see whole maps."""

    named_outputs = BodyMaps

    def __init__(self, spec: specs.RetinaNet, per_cell: int, classes: int) -> None:
        super().__init__()
        self.backbone = build_backbone(spec.backbone, spec.neck.first_stage)
        self.neck = FPN(spec.neck, self.backbone.channels)
        self.tower = _tower(spec, spec.class_norm)
        self.box_tower = nn.Identity() if spec.defers_box_tower else _tower(spec, spec.box_norm)
        width = (spec.neck.channels, *spec.tower)[-1]
        self.classifier = Conv(width, per_cell * classes, 3).per_class(per_cell)

    def forward(self, images: Tensor) -> BodyMaps:
        levels = self.neck(self.backbone(nchw(images)))
        logits = [nhwc(self.classifier(x)) for x in _on_each_level(self.tower, levels)]
        return BodyMaps([nhwc(x) for x in _on_each_level(self.box_tower, levels)], logits)


class RetinaHeads(NamedTuple):
    """`logits` has a [batch, anchors, classes] table for each level, each class under a sigmoid."""

    grid: Grid
    logits: list[Tensor]
    deltas: PerAnchor


class RetinaNet(Network):
    def __init__(self, spec: specs.RetinaNet, model: specs.ModelSpec) -> None:
        super().__init__(model)
        self.anchors = AnchorGrid(spec.anchors)
        per_cell = self.anchors.per_cell[0]
        self.body = Body(spec, per_cell, self.classes)
        widths = (spec.neck.channels, *spec.tower)
        output = Conv(widths[-1], per_cell * 4, 3, precise=True)
        deferred = spec.tower if spec.defers_box_tower else ()
        self.deltas = Tower(list(conv_stack(widths[0], deferred)), output, 4)
        self.decoder = DenseDecoder(spec.coder, spec.top_k)

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> RetinaHeads:
        maps = self.body(images)
        grid = self.anchors(images, maps.logits)
        logits = [by_anchor([level], self.classes) for level in maps.logits]
        return RetinaHeads(grid, logits, self.deltas.defer(maps.box_inputs, grid))

    def decode(self, heads: RetinaHeads, request: Request, limit: int, ops: Ops) -> Output:
        request = request.for_logits()
        found, deltas = self.decoder(heads.logits, heads.deltas, heads.grid, request, limit, ops)
        largest = max_of(*heads.logits, deltas.abs())
        return Output(largest, found.boxes, found.scores.sigmoid(), found.classes)
