"""YOLOv2 (Redmon and Farhadi, 2017, "YOLO9000"), with RT-ODLab's SPPF neck and decoupled head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.models.base import Network, Output, Request, max_of
from objdet.models.dense import DenseDecoder
from objdet.nn.backbones import build_backbone
from objdet.nn.backbones.darknet import unit
from objdet.nn.heads import Computed, PerAnchor, by_anchor
from objdet.nn.layers import Conv, nchw, nhwc
from objdet.nn.stages import Stage
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid, Grid


class Body(Stage):
    """Returns one map each of class logits, objectness logits and deltas."""

    def __init__(self, spec: specs.YoloV2, per_cell: int, classes: int) -> None:
        super().__init__()
        self.backbone = build_backbone(spec.backbone)
        self.squeeze = unit(self.backbone.channels[-1], 512, 1)
        self.merge = unit(2048, 512, 1)
        self.class_tower = nn.Sequential(unit(512, 512, 3), unit(512, 512, 3))
        self.box_tower = nn.Sequential(unit(512, 512, 3), unit(512, 512, 3))
        self.classifier = Conv(512, per_cell * classes, 1, precise=True).per_class(per_cell)
        self.objectness = Conv(512, per_cell, 1, precise=True)
        self.deltas = Conv(512, per_cell * 4, 1, precise=True)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pools = [self.squeeze(self.backbone(nchw(images))[-1])]
        for _ in range(3):
            pools.append(F.max_pool2d(pools[-1], 5, stride=1, padding=2))
        x = self.merge(torch.cat(pools, dim=1))
        boxes = self.box_tower(x)
        logits = self.classifier(self.class_tower(x))
        return nhwc(logits), nhwc(self.objectness(boxes)), nhwc(self.deltas(boxes))


class YoloV2Heads(NamedTuple):
    """`logits` is [batch, anchors, classes] and `objectness` [batch, anchors, 1], both logits."""

    grid: Grid
    logits: Tensor
    objectness: Tensor
    deltas: PerAnchor


class YoloV2(Network):
    def __init__(self, spec: specs.YoloV2, model: specs.ModelSpec) -> None:
        super().__init__(model)
        self.spec = spec
        self.anchors = AnchorGrid(spec.anchors)
        self.body = Body(spec, self.anchors.per_cell[0], self.classes)

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> YoloV2Heads:
        logits, objectness, deltas = self.body(images)
        return YoloV2Heads(
            self.anchors(images, [logits]),
            by_anchor([logits], self.classes),
            by_anchor([objectness], 1),
            Computed(by_anchor([deltas], 4)),
        )

    def decode(self, heads: YoloV2Heads, request: Request, limit: int, ops: Ops) -> Output:
        scores = (heads.objectness.float().sigmoid() * heads.logits.float().sigmoid()).sqrt()
        top_k = min(max(self.spec.top_k, limit), scores.shape[1])
        decoder = DenseDecoder(self.spec.coder, top_k)
        found, deltas = decoder([scores], heads.deltas, heads.grid, request, limit, ops)
        largest = max_of(heads.logits, heads.objectness, deltas.abs())
        return Output(largest, found.boxes, found.scores, found.classes)
