"""RetinaNet."""

from torch import Tensor

from objdet import specs
from objdet.models.base import Network, Output, Request, peak_of, select_per_level
from objdet.nn.backbones.resnet import ResNet
from objdet.nn.fpn import FPN
from objdet.nn.layers import Conv, Stage, conv_stack, nchw, nhwc
from objdet.nn.tower import Tower, by_anchor
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid


class Body(Stage):
    """Returns the pyramid's levels, then each one's class logits."""

    def __init__(self, spec: specs.RetinaNet, per_cell: int, classes: int) -> None:
        super().__init__()
        self.trunk = ResNet(spec.trunk, spec.pyramid.first_stage)
        self.fpn = FPN(spec.pyramid, self.trunk.channels)
        self.tower = conv_stack(spec.pyramid.channels, spec.tower)
        width = (spec.pyramid.channels, *spec.tower)[-1]
        self.classifier = Conv(width, per_cell * classes, 3).per_class(per_cell)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        levels = self.fpn(self.trunk(nchw(images)))
        logits = [self.classifier(self.tower(level)) for level in levels]
        return tuple(map(nhwc, levels + logits))


class RetinaNet(Network):
    def __init__(self, model: specs.ModelSpec) -> None:
        super().__init__(model)
        assert isinstance(model.network, specs.RetinaNet)
        self.spec = spec = model.network
        self.anchors = AnchorGrid(spec.anchors)
        per_cell = self.anchors.per_cell[0]
        self.body = Body(spec, per_cell, self.classes)
        widths = (spec.pyramid.channels, *spec.tower)
        convs = conv_stack(widths[0], spec.tower)
        self.deltas = Tower(list(convs), Conv(widths[-1], per_cell * 4, 3, precise=True), 4)

    def forward(self, images: Tensor, request: Request, limit: int, ops: Ops) -> Output:
        outputs = self.body(images)
        levels, logits = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
        grid = self.anchors(images, levels)
        # A sigmoid keeps the order, so only the survivors need one.
        tables = [by_anchor([level], self.classes) for level in logits]
        floor = request.min_score.logit()
        picks = select_per_level(tables, grid, floor, self.spec.candidates, request.allowed, ops)
        deltas = self.deltas(levels, grid, picks, ops.static)
        found = ops.decode(picks, deltas, grid, self.spec.coder, request.sizes)
        found = ops.suppress(found, request.iou_threshold, limit)
        peak = peak_of(*logits, deltas.abs())
        return Output(peak, found.boxes, found.scores.sigmoid(), found.classes)
