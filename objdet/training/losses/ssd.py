"""SSD's MultiBox loss, as torchvision computes it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from objdet import specs
from objdet.models.ssd import SSD, SsdHeads
from objdet.training.losses.base import Loss, Optimiser, Target, Terms
from objdet.training.losses.dense import anchor_boxes, delta_errors, huber_sum, mined_cross_entropy
from objdet.training.losses.matching import Matcher, Positives, one_best_anchor


class SsdLoss(Loss):
    optimiser = Optimiser("sgd", 0.002, 64, 5e-4)
    matcher = Matcher(0.5, 0.5, one_best_anchor)

    def __init__(self, network: SSD, spec: specs.ModelSpec) -> None:
        super().__init__(network)

    def forward(
        self, heads: SsdHeads, sizes: Tensor, targets: Sequence[Target], generator: torch.Generator
    ) -> Terms:
        targets = [target.ordinary() for target in targets]
        anchors = anchor_boxes(heads.grid)
        assigned = torch.stack([self.matcher(target.boxes, anchors) for target in targets])
        positives = Positives.of(assigned, targets)
        entropy = mined_cross_entropy(torch.cat(heads.logits, dim=1), assigned, positives)
        coder = self.network.decoder.coder
        errors = delta_errors(heads.deltas, heads.grid, coder, positives, len(targets))
        return {"class": entropy / positives.divisor, "box": huber_sum(errors) / positives.divisor}
