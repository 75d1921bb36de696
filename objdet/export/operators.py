"""objdet's operations as ONNX's own operators, for one image of any size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from objdet.nn.layers import nchw, nhwc
from objdet.ops import Ops
from objdet.ops.boxes import pairwise_iou
from objdet.ops.candidates import EMPTY, Candidates, TopK
from objdet.ops.roi_align import pyramid_levels
from objdet.ops.soft_nms import lowered_scores
from objdet.specs import Pooler, SoftNms

OPSET = 18


@dataclass(frozen=True)
class OnnxOps(Ops):
    """`levels` counts the pyramid's, within which an RPN's boxes compete as within classes."""

    classes: int = 0
    levels: int = 0

    def suppress(
        self,
        found: Candidates,
        iou_threshold: Tensor,
        limit: int,
        *,
        fast: bool = False,
        merge_classes: Tensor | None = None,
    ) -> Candidates:
        assert merge_classes is None
        if fast:
            survives = _fast_nms(found, iou_threshold, self.classes)
        else:
            survives = _greedy_nms(found, iou_threshold, max(self.classes, self.levels))
        scores, slots = _best(found.scores.masked_fill(~survives, EMPTY), EMPTY, limit)
        return found.take(slots.masked_fill(scores == EMPTY, -1)[:, : _count(scores > EMPTY)])


def _count(filled: Tensor) -> Any:
    """Later steps then run only on the filled slots, or on one slot if there is none."""
    count = filled.sum().clamp(min=1).item()
    torch._check(count >= 1)
    torch._check(count <= filled.shape[1])
    return count


def onnx_ops(classes: int, levels: int) -> Ops:
    # Selection reads only the first threshold, since an exported graph has one for all classes.
    return OnnxOps(
        _select,
        _select_per_class,
        roi_align=_roi_align,
        soft_nms=_soft_nms,
        static=True,
        classes=classes,
        levels=levels,
    )


def _best(scores: Tensor, threshold: Tensor | float, k: int) -> tuple[Tensor, Tensor]:
    # Padding lets one k serve every input size.
    scores, index = F.pad(scores, (0, k), value=EMPTY).topk(k)
    passes = scores > threshold
    return scores.masked_fill(~passes, EMPTY), index * passes


def _select(table: Tensor, thresholds: Tensor, k: int) -> TopK:
    scores, entries = _best(table.flatten(1), thresholds[0], k)
    return TopK(scores, entries // table.shape[2], entries % table.shape[2])


def _select_per_class(table: Tensor, thresholds: Tensor, k: int) -> TopK:
    scores, indices = _best(table.transpose(1, 2), thresholds[0], k)
    classes = torch.arange(table.shape[2])[:, None].expand_as(indices)
    return TopK(scores.flatten(1), indices.flatten(1), classes.flatten(1))


def _fast_nms(found: Candidates, iou_threshold: Tensor, classes: int) -> Tensor:
    """The candidates come class by class, each by falling score."""
    boxes, real = found.boxes.view(classes, -1, 4), found.scores.view(classes, -1, 1) > EMPTY
    overlaps = torch.where(real, pairwise_iou(boxes, boxes), 0) > iou_threshold
    return (overlaps.float().triu(1).amax(1) == 0).view_as(found.scores)


def _greedy_nms(found: Candidates, iou_threshold: Tensor, groups: int) -> Tensor:
    slots = (found.scores[0] > EMPTY).nonzero()[:, 0]
    member = found.classes[0, slots] == torch.arange(groups)[:, None]
    scores = torch.where(member, found.scores[0, slots], EMPTY)
    no_cap, lowest = torch.tensor([2**31]), torch.tensor([torch.finfo(torch.float32).min])
    inputs = [found.boxes[:, slots], scores[None], no_cap, iou_threshold.view(1), lowest]
    # The operator's number of rows is its own; the graph only passes them on.
    kept = torch.onnx.ops.symbolic(
        "NonMaxSuppression", inputs, dtype=torch.int64, shape=(slots.nonzero().shape[0], 3)
    )
    survivors = slots[kept[:, 2]]
    return torch.zeros_like(found.indices[0]).scatter(0, survivors, survivors + 1)[None] > 0


def _soft_nms(
    found: Candidates, least: Tensor, iou_threshold: Tensor, spec: SoftNms, limit: int
) -> tuple[Tensor, Tensor]:
    """ONNX has no such operator, so this is a loop."""
    rounds = torch.arange(limit)[None]

    def goes_on(done: Tensor, scores: Tensor, *_: Tensor) -> Tensor:
        return (done < limit) & (scores.max() > 0)

    def keep_one(done: Tensor, scores: Tensor, slots: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
        best, slot = scores[None].max(1, keepdim=True)
        (scores,) = lowered_scores(
            found._replace(scores=scores[None]), slot, least, iou_threshold, spec
        )
        return done + 1, scores, slots.where(rounds != done, slot), kept.where(rounds != done, best)

    start = torch.tensor(0), found.scores[0], torch.full_like(rounds, -1), torch.zeros(1, limit)
    _, _, slots, scores = torch.while_loop(goes_on, keep_one, start)
    count = _count(slots >= 0)
    return slots[:, :count], scores[:, :count]


def _roi_align(maps: Sequence[Tensor], boxes: Tensor, pooler: Pooler, finest_stride: int) -> Tensor:
    boxes, side, channels = boxes[0], pooler.size, maps[0].shape[-1]
    levels = pyramid_levels(boxes, pooler)
    pooled = boxes.new_zeros(boxes.shape[0], channels, side, side)
    for level in range(pooler.levels):
        members = (levels == level).nonzero()[:, 0]
        settings: dict[str, int | float | str] = {
            "coordinate_transformation_mode": ("" if pooler.aligned else "output_") + "half_pixel",
            "output_height": side,
            "output_width": side,
            "sampling_ratio": pooler.sampling_ratio,
            "spatial_scale": 1 / (finest_stride << level),
        }
        pooled[members] = torch.onnx.ops.symbolic(
            "RoiAlign",
            [nchw(maps[level]), boxes[members], torch.zeros_like(members)],
            settings,  # type: ignore[arg-type]
            dtype=torch.float32,
            shape=(members.shape[0], channels, side, side),
        )
    return nhwc(pooled)
