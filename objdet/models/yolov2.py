"""YOLOv2 with an SPPF neck and a decoupled head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.errors import ObjdetError
from objdet.models.base import Network, Output, Request, peak_of
from objdet.nn.backbones.darknet import Darknet19, unit
from objdet.nn.layers import Conv, Stage, nchw, nhwc
from objdet.nn.tower import by_anchor
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid
from objdet.ops.candidates import take_rows


class Body(Stage):
    """Returns class logits, objectness logits and deltas."""

    def __init__(self, per_cell: int, classes: int) -> None:
        super().__init__()
        self.trunk = Darknet19()
        self.squeeze = unit(1024, 512, 1)
        self.merge = unit(2048, 512, 1)
        self.class_tower = nn.Sequential(unit(512, 512, 3), unit(512, 512, 3))
        self.box_tower = nn.Sequential(unit(512, 512, 3), unit(512, 512, 3))
        self.classifier = Conv(512, per_cell * classes, 1, precise=True).per_class(per_cell)
        self.objectness = Conv(512, per_cell, 1, precise=True)
        self.deltas = Conv(512, per_cell * 4, 1, precise=True)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        pools = [self.squeeze(self.trunk(nchw(images)))]
        for _ in range(3):
            pools.append(F.max_pool2d(pools[-1], 5, stride=1, padding=2))
        x = self.merge(torch.cat(pools, dim=1))
        boxes = self.box_tower(x)
        logits = self.classifier(self.class_tower(x))
        return nhwc(logits), nhwc(self.objectness(boxes)), nhwc(self.deltas(boxes))


class YoloV2(Network):
    def __init__(self, model: specs.ModelSpec) -> None:
        super().__init__(model)
        assert isinstance(model.network, specs.YoloV2)
        size = model.preprocess.size
        if isinstance(size, specs.Stretch) and min(size.height, size.width) < 32:
            raise ObjdetError("YOLOv2 needs an image_size of 32 or more")
        self.spec = model.network
        self.anchors = AnchorGrid(self.spec.anchors)
        self.body = Body(self.anchors.per_cell[0], self.classes)

    def forward(self, images: Tensor, request: Request, limit: int, ops: Ops) -> Output:
        logits, objectness, deltas = self.body(images)
        grid = self.anchors(images, [logits])
        scores = by_anchor([logits], self.classes).float().sigmoid()
        scores = (by_anchor([objectness], 1).float().sigmoid() * scores).sqrt()
        k = min(max(self.spec.candidates, limit), scores.shape[1])
        picks = ops.select(scores, request.min_score, k, request.allowed)
        picked = take_rows(by_anchor([deltas], 4), picks.rows)
        found = ops.decode(picks, picked, grid, self.spec.coder, request.sizes)
        found = ops.suppress(found, request.iou_threshold, limit)
        peak = peak_of(logits, objectness, deltas.abs())
        return Output(peak, found.boxes, found.scores, found.classes)
