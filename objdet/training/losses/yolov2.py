"""YOLOv2's loss as RT-ODLab computes it: objectness, classes scored by GIoU, and GIoU itself."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from objdet import specs
from objdet.models.yolov2 import YoloV2, YoloV2Heads
from objdet.ops.anchors import Grid
from objdet.ops.boxes import corners_around, decode, pairwise_iou
from objdet.ops.candidates import EMPTY
from objdet.training.losses.base import Loss, Optimiser, Target, Terms
from objdet.training.losses.dense import as_selection
from objdet.training.losses.matching import Positives, last_claims
from objdet.training.losses.overlaps import generalised_iou

_BOX_WEIGHT = 5.0


class YoloV2Loss(Loss):
    optimiser = Optimiser("adamw", 1e-3, 64, 0.05, max_gradient_norm=35.0)

    def __init__(self, network: YoloV2, spec: specs.ModelSpec) -> None:
        super().__init__(network)
        self.coder = network.spec.coder.replace(clip=False, min_side=None)

    def forward(
        self,
        heads: YoloV2Heads,
        sizes: Tensor,
        targets: Sequence[Target],
        generator: torch.Generator,
    ) -> Terms:
        targets = [target.ordinary() for target in targets]
        assigned = torch.stack([match_in_cells(target.boxes, heads.grid) for target in targets])
        positives = Positives.of(assigned, targets)

        top = as_selection(positives, len(targets))
        found = decode(top, heads.deltas.at(top, static=True), heads.grid, self.coder, sizes)
        # Decoding drops a box that is not finite, which must show here.
        boxes = found.boxes.where(found.scores[..., None] > EMPTY, torch.nan)[top.scores > EMPTY]
        overlaps = generalised_iou(boxes, positives.boxes)

        logits = heads.logits[positives.images, positives.indices].float()
        # As in the original, the gradient also flows through these targets.
        wanted = F.one_hot(positives.classes, logits.shape[1]) * overlaps.clamp(min=0)[:, None]
        objectness = heads.objectness[..., 0].float()
        sums = {
            "objectness": _entropy_sum(objectness, (assigned >= 0).float()),
            "class": _entropy_sum(logits, wanted),
            "box": _BOX_WEIGHT * (1 - overlaps).sum(),
        }
        return {name: total / positives.divisor for name, total in sums.items()}


def match_in_cells(boxes: Tensor, grid: Grid) -> Tensor:
    """In the cell of its centre, an object takes the anchors most like it in shape."""
    (level,) = grid.levels
    sides = boxes[:, 2:] - boxes[:, :2]
    origin = boxes.new_zeros(2)
    ious = pairwise_iou(corners_around(origin, sides), corners_around(origin, grid.shapes))
    claims = (ious > 0.5).scatter_(1, ious.argmax(1, keepdim=True), True)

    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    cells = (centres / boxes.new_tensor([level.stride_x, level.stride_y])).floor().long()
    on_map = (cells >= 0) & (cells < cells.new_tensor([level.columns, level.rows]))
    objects, places = (claims & (on_map & (sides >= 1)).all(1, keepdim=True)).nonzero().T
    anchors = (cells[objects, 1] * level.columns + cells[objects, 0]) * level.per_cell + places
    return last_claims(objects, anchors, level.rows * level.columns * level.per_cell)


def _entropy_sum(logits: Tensor, wanted: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
