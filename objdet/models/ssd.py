"""SSD300."""

from collections.abc import Sequence

from torch import Tensor, nn

from objdet import specs
from objdet.models.base import Network, Output, Request, peak_of, select_per_level
from objdet.nn.backbones.vgg import SsdVgg
from objdet.nn.layers import Conv, Stage, nchw, nhwc
from objdet.nn.tower import by_anchor
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid
from objdet.ops.candidates import take_rows


class Body(Stage):
    """Returns each level's class logits, then each level's deltas."""

    input_shapes = ((-1, 300, 300, 3),)

    def __init__(self, per_cell: Sequence[int], softmax_width: int) -> None:
        super().__init__()
        self.trunk = SsdVgg()
        levels = list(zip(self.trunk.channels, per_cell, strict=True))
        self.classifiers = nn.ModuleList(
            Conv(inputs, anchors * softmax_width, 3).per_class(anchors, background=True)
            for inputs, anchors in levels
        )
        self.deltas = nn.ModuleList(
            Conv(inputs, anchors * 4, 3, precise=True) for inputs, anchors in levels
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        heads = zip([*self.classifiers, *self.deltas], self.trunk(nchw(images)) * 2, strict=True)
        return tuple(nhwc(head(level)) for head, level in heads)


class SSD(Network):
    def __init__(self, model: specs.ModelSpec) -> None:
        super().__init__(model)
        assert isinstance(model.network, specs.SSD)
        self.spec = model.network
        self.anchors = AnchorGrid(self.spec.anchors)
        self.body = Body(self.anchors.per_cell, self.softmax_width)

    def forward(self, images: Tensor, request: Request, limit: int, ops: Ops) -> Output:
        outputs = self.body(images)
        logits, deltas = outputs[:6], by_anchor(outputs[6:], 4)
        grid = self.anchors(images, logits)
        tables = [
            by_anchor([level], self.softmax_width).float().softmax(-1)[..., : self.classes]
            for level in logits
        ]
        k = self.spec.candidates
        picks = select_per_level(tables, grid, request.min_score, k, request.allowed, ops)
        found = ops.decode(
            picks, take_rows(deltas, picks.rows), grid, self.spec.coder, request.sizes
        )
        found = ops.suppress(found, request.iou_threshold, limit)
        return Output(peak_of(*logits, deltas.abs()), found.boxes, found.scores, found.classes)
