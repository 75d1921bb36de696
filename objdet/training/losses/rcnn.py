"""The losses of Faster and Mask R-CNN, as Detectron2 computes them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import roi_align

from objdet import specs
from objdet.models.base import Request
from objdet.models.rcnn.network import RCNN, RcnnHeads
from objdet.models.rcnn.rpn import RpnHeads
from objdet.ops import Ops
from objdet.ops.candidates import EMPTY, gather_rows
from objdet.training.losses.base import Loss, Optimiser, Target, Terms
from objdet.training.losses.dense import anchor_boxes, as_selection, delta_errors
from objdet.training.losses.encoding import encode
from objdet.training.losses.matching import IGNORED, Matcher, Positives, Sampler, all_best_anchors

_OPS = Ops()


class RcnnLoss(Loss):
    """The RoI heads learn on a sample of each image's `proposals` and of its objects' own boxes.

    Their cost is in proportion to the size of `region_sampler`.
    """

    optimiser = Optimiser("sgd", 0.02, 16, 1e-4)
    anchor_matcher, anchor_sampler = Matcher(0.3, 0.7, all_best_anchors), Sampler(256, 0.5)
    region_matcher, region_sampler = Matcher(0.5, 0.5), Sampler(512, 0.25)
    top_k, proposals = 2000, 1000
    network: RCNN

    def __init__(self, network: RCNN, spec: specs.ModelSpec) -> None:
        super().__init__(network)

    def forward(
        self, heads: RcnnHeads, sizes: Tensor, targets: Sequence[Target], generator: torch.Generator
    ) -> Terms:
        targets = [target.ordinary() for target in targets]
        terms = self._rpn_terms(heads.rpn, targets, generator)
        regions, assigned = self.sample_regions(heads.rpn, sizes, targets, generator)
        positives = Positives.of(assigned, targets)
        # Many regions add their gradients into one cell, which 16 bits would round away.
        levels = [level.float() for level in heads.levels]
        terms |= self._box_terms(levels, regions, assigned, positives)
        if self.network.has_masks:
            terms["mask"] = self._mask_term(levels, regions, positives, sizes, targets)
        return terms

    def _rpn_terms(
        self, heads: RpnHeads, targets: Sequence[Target], generator: torch.Generator
    ) -> Terms:
        anchors = anchor_boxes(heads.grid)
        assigned = torch.full((len(targets), len(anchors)), IGNORED, device=anchors.device)
        for row, target in zip(assigned, targets, strict=True):
            matches = self.anchor_matcher(target.boxes, anchors)
            drawn = self.anchor_sampler(matches, generator)
            row[drawn] = matches[drawn]
        used = assigned != IGNORED
        logits = torch.cat(heads.objectness, dim=1)[used][:, 0].float()
        wanted = (assigned[used] >= 0).float()
        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
        positives, coder = Positives.of(assigned, targets), self.network.rpn.spec.coder
        errors = delta_errors(heads.deltas, heads.grid, coder, positives, len(targets))
        divisor = self.anchor_sampler.size * len(targets)
        return {"rpn_objectness": entropy / divisor, "rpn_box": errors.abs().sum() / divisor}

    @torch.no_grad()
    def sample_regions(
        self, heads: RpnHeads, sizes: Tensor, targets: Sequence[Target], generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """[batch, regions, 4] boxes and their assignments, in which padding is ignored."""
        unread = torch.zeros((), device=sizes.device)
        request = Request(sizes.float(), unread, unread, unread)
        found, _ = self.network.rpn.propose(heads, request, _OPS, self.top_k, self.proposals)
        regions, assigned = [], []
        for boxes, scores, target in zip(found.boxes, found.scores, targets, strict=True):
            boxes = torch.cat([boxes[scores > EMPTY], target.boxes])
            matches = self.region_matcher(target.boxes, boxes)
            drawn = self.region_sampler(matches, generator)
            regions.append(boxes[drawn])
            assigned.append(matches[drawn])
        return pad_sequence(regions, True), pad_sequence(assigned, True, IGNORED)

    def _box_terms(
        self, levels: Sequence[Tensor], regions: Tensor, assigned: Tensor, positives: Positives
    ) -> Terms:
        if not regions.numel():
            return dict.fromkeys(["class", "box"], regions.new_zeros(()))
        spec, classes = self.network.roi_heads.box_spec, self.network.classes
        logits, deltas = self.network.roi_heads.predict_boxes(levels, regions, _OPS)
        used, width = assigned != IGNORED, logits.shape[-1]
        logits, labels = logits[used], positives.labels(assigned, width - 1)[used]
        if spec.activation == "softmax":
            entropy = F.cross_entropy(logits, labels, reduction="sum")
        else:
            logits, wanted = logits[:, :classes], F.one_hot(labels, width)[:, :classes].float()
            entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")

        places = positives.images, positives.indices
        found = deltas[*places, 0 if spec.class_agnostic else positives.classes].float()
        errors = found - encode(positives.boxes, regions[places], spec.coder)
        return {"class": entropy / len(labels), "box": errors.abs().sum() / len(labels)}

    def _mask_term(
        self,
        levels: Sequence[Tensor],
        regions: Tensor,
        positives: Positives,
        sizes: Tensor,
        targets: Sequence[Target],
    ) -> Tensor:
        has_masks = torch.tensor([target.masks is not None for target in targets])
        positives = positives.take(has_masks.to(regions.device)[positives.images])
        if not len(positives.images):
            return regions.new_zeros(())
        top = as_selection(positives, len(targets))
        filled, roi_heads = top.scores > EMPTY, self.network.roi_heads
        boxes = gather_rows(regions, top.indices)
        pooled = roi_heads.pool_for_masks(levels, boxes * filled[..., None], _OPS)
        logits = roi_heads.predict_masks(pooled[filled.flatten()], positives.classes)

        wanted = []
        for image, (width, height) in enumerate(sizes.long().tolist()):
            objects, masks = positives.objects[positives.images == image], targets[image].masks
            if masks is not None and len(objects):
                own = boxes[image, filled[image]]
                wanted.append(crop_masks(masks[:, :height, :width], objects, own, logits.shape[1]))
        return F.binary_cross_entropy_with_logits(logits, torch.cat(wanted).float())


def crop_masks(masks: Tensor, objects: Tensor, boxes: Tensor, side: int) -> Tensor:
    """[boxes, side, side]: under each box, the mask that `objects` names."""
    rois = torch.cat([objects[:, None], boxes], dim=1)
    shares: Tensor = roi_align(masks[:, None].float(), rois, side, sampling_ratio=0, aligned=True)
    return shares[:, 0] >= 0.5
