"""YOLACT's loss: SSD's two terms, the masks, a semantic segmentation and YOLACT++'s mask IoU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.models.yolact import Yolact, YolactHeads, covered_cells
from objdet.nn.layers import nchw
from objdet.training.losses.base import Loss, Optimiser, Target, Terms, in_fp32
from objdet.training.losses.dense import (
    anchor_boxes,
    delta_errors,
    huber_sum,
    mined_cross_entropy,
    values_at,
)
from objdet.training.losses.matching import IGNORED, Matcher, Positives, distinct_anchors, draw
from objdet.training.losses.overlaps import area, intersection

_BOX_WEIGHT, _MASK_WEIGHT, _MASK_IOU_WEIGHT = 1.5, 6.125, 25.0
# An anchor with more than this share of its area in a crowd is not background.
_CROWDED = 0.7
# The re-scorer learns only from masks of more cells than this.
_SMALL_MASK = 25


class YolactLoss(Loss):
    """`semantic` predicts each class's pixels from the finest level, in training only.

    An image's mask term is estimated from at most `masks_per_image` of its positives.
    """

    optimiser = Optimiser("sgd", 1e-3, 8, 5e-4)
    matcher = Matcher(0.4, 0.5, distinct_anchors)
    network: Yolact

    def __init__(self, network: Yolact, spec: specs.ModelSpec) -> None:
        super().__init__(network)
        assert isinstance(spec.network, specs.Yolact)
        size = spec.preprocess.size
        is_large = isinstance(size, specs.Stretch) and min(size.height, size.width) >= 700
        self.masks_per_image = 300 if is_large else 100
        self.semantic = nn.utils.skip_init(nn.Conv2d, spec.network.neck.channels, spec.classes, 1)
        nn.init.xavier_uniform_(self.semantic.weight, generator=torch.Generator().manual_seed(0))
        nn.init.zeros_(self.semantic.bias)

    def assign(self, target: Target, anchors: Tensor) -> Tensor:
        """Indices count the ordinary objects."""
        assigned = self.matcher(target.ordinary().boxes, anchors)
        shares = intersection(target.boxes[target.crowds, None], anchors) / area(anchors)
        return assigned.masked_fill_((shares > _CROWDED).any(0) & (assigned < 0), IGNORED)

    def forward(
        self,
        heads: YolactHeads,
        sizes: Tensor,
        targets: Sequence[Target],
        generator: torch.Generator,
    ) -> Terms:
        anchors = anchor_boxes(heads.grid)
        assigned = torch.stack([self.assign(target, anchors) for target in targets])
        targets = [target.ordinary() for target in targets]
        positives = Positives.of(assigned, targets)
        coder = self.network.decoder.coder
        errors = delta_errors(heads.deltas, heads.grid, coder, positives, len(targets))
        sums = {
            "class": mined_cross_entropy(heads.logits, assigned, positives),
            "box": _BOX_WEIGHT * huber_sum(errors),
            **self._mask_sums(heads, positives, targets, generator),
        }
        terms = {name: total / positives.divisor for name, total in sums.items()}
        return terms | {"semantic": self._semantic_term(heads.finest, targets)}

    def _mask_sums(
        self,
        heads: YolactHeads,
        positives: Positives,
        targets: Sequence[Target],
        generator: torch.Generator,
    ) -> Terms:
        names = ["mask"] if self.network.rescorer is None else ["mask", "mask_iou"]
        sums = dict.fromkeys(names, positives.boxes.new_zeros(()))
        if all(target.masks is None or not len(target.masks) for target in targets):
            return sums
        (prototypes,) = self.network.protonet(heads.finest)
        coefficients = values_at(heads.coefficients, positives, len(targets)).tanh()
        for image, (basis, target) in enumerate(zip(prototypes.float(), targets, strict=True)):
            own = positives.images == image
            if target.masks is None or not own.any():
                continue
            chosen = draw(own, self.masks_per_image, generator)
            used, cells = positives.take(chosen), basis.shape[:2]
            with in_fp32(basis):
                logits = (coefficients[chosen] @ basis.flatten(0, 1).T).view(-1, *cells)
            wanted = _resized(target.masks, cells)[used.objects]
            boxes = used.boxes / used.boxes.new_tensor(target.masks.shape[:0:-1] * 2)
            rows = covered_cells(boxes[:, 1::2], cells[0])
            crops = rows[:, :, None] & covered_cells(boxes[:, ::2], cells[1])[:, None]

            entropy = F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="none")
            means = (entropy * crops).sum((1, 2)) / (area(boxes) * cells.numel())
            sums["mask"] = sums["mask"] + _MASK_WEIGHT * means.mean() * own.sum()
            if self.network.rescorer is not None:
                errors = self._iou_errors(logits.sigmoid() * crops, wanted, used.classes)
                sums["mask_iou"] = sums["mask_iou"] + _MASK_IOU_WEIGHT * huber_sum(errors)
        return sums

    def _iou_errors(self, masks: Tensor, wanted: Tensor, classes: Tensor) -> Tensor:
        """How far the re-scorer is from the true IoUs. The gradient also reaches the masks."""
        assert self.network.rescorer is not None
        large = wanted.sum((1, 2)) > _SMALL_MASK
        if not large.any():
            return masks.new_zeros(0)
        masks, wanted = masks[large], wanted[large]
        found = masks > 0.5
        ious = (found & wanted).sum((1, 2)) / (found | wanted).sum((1, 2))
        predicted: Tensor = self.network.rescorer(masks[None], classes[None, large])[0]
        return predicted - ious

    def _semantic_term(self, finest: Tensor, targets: Sequence[Target]) -> Tensor:
        logits = self.semantic(nchw(finest)).float()
        wanted = torch.zeros_like(logits)
        for maps, target in zip(wanted, targets, strict=True):
            if target.masks is not None and len(target.masks):
                maps.index_add_(0, target.classes, _resized(target.masks, maps.shape[1:]).float())
        known = [target.masks is not None or not len(target.boxes) for target in targets]
        entropy = F.binary_cross_entropy_with_logits(logits, wanted.clamp_(max=1), reduction="none")
        return entropy.sum(1).mean((1, 2))[known].sum() / len(targets)


def _resized(masks: Tensor, cells: Sequence[int]) -> Tensor:
    shares: Tensor = F.interpolate(masks[:, None].float(), tuple(cells), mode="bilinear")
    return shares[:, 0] > 0.5
