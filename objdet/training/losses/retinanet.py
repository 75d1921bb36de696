"""RetinaNet's focal and L1 losses, as Detectron2 computes them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from objdet import specs
from objdet.models.retinanet import RetinaHeads, RetinaNet
from objdet.training.losses.base import Loss, Optimiser, Target, Terms
from objdet.training.losses.dense import anchor_boxes, delta_errors
from objdet.training.losses.matching import IGNORED, Matcher, Positives, all_best_anchors

_ALPHA = 0.25
# As a negative, this logit costs exactly nothing.
_SILENT = -1e4


class RetinaNetLoss(Loss):
    """Both terms are divided by `normaliser`, a moving average of the number of positives."""

    optimiser = Optimiser("sgd", 0.01, 16, 1e-4)
    matcher = Matcher(0.4, 0.5, all_best_anchors)
    normaliser: Tensor

    def __init__(self, network: RetinaNet, spec: specs.ModelSpec) -> None:
        super().__init__(network)
        self.register_buffer("normaliser", torch.tensor(100.0))

    def forward(
        self,
        heads: RetinaHeads,
        sizes: Tensor,
        targets: Sequence[Target],
        generator: torch.Generator,
    ) -> Terms:
        targets = [target.ordinary() for target in targets]
        anchors = anchor_boxes(heads.grid)
        assigned = torch.stack([self.matcher(target.boxes, anchors) for target in targets])
        positives = Positives.of(assigned, targets)
        self.normaliser = 0.9 * self.normaliser + 0.1 * positives.divisor

        logits = torch.cat(heads.logits, dim=1).float()
        own = positives.images, positives.indices, positives.classes
        others = logits.masked_fill((assigned == IGNORED)[..., None], _SILENT)
        others[own] = _SILENT
        focal = _ALPHA * _focal_sum(-logits[own]) + (1 - _ALPHA) * _focal_sum(others)
        coder = self.network.decoder.coder
        errors = delta_errors(heads.deltas, heads.grid, coder, positives, len(targets))
        return {"class": focal / self.normaliser, "box": errors.abs().sum() / self.normaliser}


def _focal_sum(logits: Tensor) -> Tensor:
    """The sum of -p^2 ln(1 - p), for logits that should be low."""
    return (logits.sigmoid().square() * F.softplus(logits)).sum()
