"""The two stages in a row: features, proposals, then the RoI heads."""

from typing import NamedTuple

from torch import Tensor

from objdet import specs
from objdet.models.base import Floats, Network, Output, Request, max_of
from objdet.models.rcnn.cascade import CascadeRoIHeads
from objdet.models.rcnn.roi_heads import RoIHeads, Surroundings
from objdet.models.rcnn.rpn import RPN, RpnHeads
from objdet.nn.backbones import build_backbone
from objdet.nn.fpn import FPN
from objdet.nn.layers import nchw, nhwc
from objdet.nn.stages import Stage
from objdet.ops import Ops
from objdet.ops.resize import Placement
from objdet.results import Mask


class Body(Stage):
    """The backbone and the neck. Returns the pyramid's levels."""

    def __init__(self, spec: specs.RCNN) -> None:
        super().__init__()
        self.backbone = build_backbone(spec.backbone, spec.neck.first_stage)
        self.neck = FPN(spec.neck, self.backbone.channels)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(nhwc(level) for level in self.neck(self.backbone(nchw(images))))


class RcnnHeads(NamedTuple):
    """All that comes before the proposals. `RoIHeads` gives its raw outputs for any boxes."""

    levels: tuple[Tensor, ...]
    rpn: RpnHeads


class RCNN(Network):
    def __init__(self, spec: specs.RCNN, model: specs.ModelSpec) -> None:
        super().__init__(model)
        self.body = Body(spec)
        self.rpn = RPN(spec.rpn, spec.neck.channels)
        finest_stride = self.body.backbone.strides[0]
        around = Surroundings(spec.neck.channels, finest_stride, self.classes, self.softmax_width)
        last = spec.stages[-1]
        self.roi_heads = (
            CascadeRoIHeads(spec.cascade, last, around) if spec.cascade else RoIHeads(last, around)
        )

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> RcnnHeads:
        levels = self.body(images)
        return RcnnHeads(levels, self.rpn(images, levels))

    def decode(self, heads: RcnnHeads, request: Request, limit: int, ops: Ops) -> Output:
        proposals, deltas = self.rpn.propose(heads.rpn, request, ops)
        output: Output = self.roi_heads(heads.levels, proposals, request, limit, ops)
        largest = max_of(output.max_activation, *heads.rpn.objectness, deltas.abs())
        return output._replace(max_activation=largest)

    def place_mask(self, grid: Floats, box: Floats, placement: Placement) -> Mask:
        return self.roi_heads.place_mask(grid, box, placement)
