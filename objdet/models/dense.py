"""From predictions at every anchor to detections: top-k, box decoding and NMS."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from objdet.models.base import Request
from objdet.nn.heads import PerAnchor
from objdet.ops import Ops
from objdet.ops.anchors import Grid
from objdet.ops.candidates import Candidates, TopK
from objdet.specs import BoxCoder


class Decoded(NamedTuple):
    """The survivors of NMS, and the [batch, slots, 4] deltas of all that entered it."""

    found: Candidates
    deltas: Tensor


class DenseDecoder(NamedTuple):
    """Keeps each score table's `top_k` pairs of anchor and class, then suppresses within a class.

    With `fast_nms` it is YOLACT's way: `top_k` anchors for each class, and Fast NMS. With
    `within_levels` it is an RPN's, whose boxes compete only with those of their own level.
    """

    coder: BoxCoder
    top_k: int
    fast_nms: bool = False
    within_levels: bool = False

    def __call__(
        self,
        scores: Sequence[Tensor],
        deltas: PerAnchor,
        grid: Grid,
        request: Request,
        limit: int,
        ops: Ops,
    ) -> Decoded:
        """`scores` has a [batch, anchors, classes] table for each level, or one for them all."""
        select = ops.select_per_class if self.fast_nms else ops.select
        selections = [select(table, request.min_scores, self.top_k) for table in scores]
        top = TopK.join(selections, grid.first_anchors[: len(scores)])
        if self.within_levels:
            levels = sum((top.indices >= first for first in grid.first_anchors[1:]), top.classes)
            top = top._replace(classes=levels)
        top_deltas = deltas.at(top, ops.static)
        found = ops.decode(top, top_deltas, grid, self.coder, request.sizes)
        return Decoded(request.suppress(found, limit, ops, fast=self.fast_nms), top_deltas)
