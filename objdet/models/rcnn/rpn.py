"""The region proposal network: a one-stage detector of the single class "object"."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from objdet import specs
from objdet.models.base import Request
from objdet.models.dense import Decoded, DenseDecoder
from objdet.nn.heads import Computed, PerAnchor, by_anchor
from objdet.nn.layers import Conv, conv_stack, nchw, nhwc
from objdet.nn.stages import Stage
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid, Grid
from objdet.ops.select import no_threshold

# The finest levels of a hundred photos would fill gigabytes, and their middles are as telling.
_CALIBRATED_SIDE = 64


class RpnMaps(NamedTuple):
    objectness: list[Tensor]
    deltas: list[Tensor]


class RpnHead(Stage):
    """The same few convolutions on every level."""

    named_outputs = RpnMaps

    def __init__(self, spec: specs.RPN, channels: int, per_cell: int) -> None:
        super().__init__()
        self.input_shapes = [(-1, -1, -1, channels)] * len(spec.anchors.strides)
        self.tower = conv_stack(channels, spec.convs)
        self.objectness = Conv(spec.convs[-1], per_cell, 1)
        self.deltas = Conv(spec.convs[-1], per_cell * 4, 1)

    def forward(self, *levels: Tensor) -> RpnMaps:
        hidden = [self.tower(nchw(level)) for level in levels]
        return RpnMaps(
            [nhwc(self.objectness(x)) for x in hidden], [nhwc(self.deltas(x)) for x in hidden]
        )

    def calibration_sample(self, x: Tensor) -> Tensor:
        top, left = (max(0, side - _CALIBRATED_SIDE) // 2 for side in x.shape[1:3])
        return x[:, top : top + _CALIBRATED_SIDE, left : left + _CALIBRATED_SIDE]


class RpnHeads(NamedTuple):
    """`objectness` has [batch, anchors, 1] logits for each level."""

    grid: Grid
    objectness: list[Tensor]
    deltas: PerAnchor


class RPN(nn.Module):
    def __init__(self, spec: specs.RPN, channels: int) -> None:
        super().__init__()
        self.spec = spec
        self.anchors = AnchorGrid(spec.anchors)
        self.head = RpnHead(spec, channels, self.anchors.per_cell[0])

    def forward(self, images: Tensor, levels: Sequence[Tensor]) -> RpnHeads:
        maps = self.head(*levels)
        objectness = [by_anchor([level], 1) for level in maps.objectness]
        deltas = Computed(by_anchor(maps.deltas, 4))
        return RpnHeads(self.anchors(images, levels), objectness, deltas)

    def propose(
        self, heads: RpnHeads, request: Request, ops: Ops, top_k: int = 0, count: int = 0
    ) -> Decoded:
        """Boxes by falling objectness logit. Of the request, only the sizes count.

        Training passes a `top_k` and a `count` of its own, in place of the spec's.
        """
        own = request._replace(
            min_scores=no_threshold(request.sizes),
            iou_threshold=torch.full_like(request.iou_threshold, self.spec.iou_threshold),
            merge_classes=None,
            soft_nms=None,
        )
        decoder = DenseDecoder(self.spec.coder, top_k or self.spec.top_k, within_levels=True)
        return decoder(
            heads.objectness, heads.deltas, heads.grid, own, count or self.spec.count, ops
        )
