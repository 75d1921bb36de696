"""From predictions at every anchor to detections: top-k, box decoding and NMS."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from objdet.models.base import Request
from objdet.nn.heads import PerAnchor
from objdet.ops import Ops
from objdet.ops.anchors import Grid
from objdet.ops.candidates import EMPTY, Candidates, TopK, gather_rows
from objdet.ops.select import best_classes
from objdet.specs import BoxCoder


class Decoded(NamedTuple):
    """The survivors of NMS, and the [batch, slots, 4] deltas of all that entered it."""

    found: Candidates
    deltas: Tensor


class DenseDecoder(NamedTuple):
    """Keeps each score table's `top_k` pairs of anchor and class, then suppresses within a class.

    With `fast_nms` it is YOLACT's way: `top_k` anchors for each class, and Fast NMS. With
    `within_levels` it is an RPN's, whose boxes compete only with those of their own level. With
    `best_class_only`, an anchor offers only its best class.
    """

    coder: BoxCoder
    top_k: int
    fast_nms: bool = False
    within_levels: bool = False
    best_class_only: bool = False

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
        selections = [self._select(table, request.min_scores, ops) for table in scores]
        top = TopK.join(selections, grid.first_anchors[: len(scores)])
        if self.within_levels:
            levels = sum((top.indices >= first for first in grid.first_anchors[1:]), top.classes)
            top = top._replace(classes=levels)
        top_deltas = deltas.at(top, ops.static)
        found = ops.decode(top, top_deltas, grid, self.coder, request.sizes)
        return Decoded(request.suppress(found, limit, ops, fast=self.fast_nms), top_deltas)

    def _select(self, table: Tensor, thresholds: Tensor, ops: Ops) -> TopK:
        if self.best_class_only:
            return select_best_class(table, thresholds, self.top_k, ops)
        return (ops.select_per_class if self.fast_nms else ops.select)(
            table, thresholds, self.top_k
        )


def select_best_class(table: Tensor, thresholds: Tensor, k: int, ops: Ops) -> TopK:
    """`best_classes`, or its twin from the kernels."""
    if not ops.static:
        return best_classes(table, thresholds, k)
    # Finding where a maximum lies is far slower than finding it, so only the survivors do that.
    top = ops.select(table.amax(-1, keepdim=True), thresholds.min()[None], k)
    classes = gather_rows(table, top.indices).argmax(-1)
    return TopK(top.scores.where(top.scores > thresholds[classes], EMPTY), top.indices, classes)
