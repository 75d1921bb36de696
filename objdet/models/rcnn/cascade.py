"""Cascade R-CNN (Cai and Vasconcelos, 2018): box heads in a row, each refining the last's boxes."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from objdet import specs
from objdet.models.rcnn.roi_heads import RoIHeads, ScoredRegions, Surroundings
from objdet.ops import Ops
from objdet.ops.candidates import Candidates, TopK, gather_rows


class CascadeRoIHeads(RoIHeads):
    """Its own heads are the last stage's."""

    def __init__(self, spec: specs.Cascade, last: specs.CascadeStage, around: Surroundings) -> None:
        super().__init__(last, around)
        self.mean = spec.mean
        self.earlier = nn.ModuleList(
            RoIHeads(stage, around, every_class=True) for stage in spec.earlier
        )

    @property
    def stages(self) -> list[RoIHeads]:
        return [*cast(Sequence[RoIHeads], self.earlier), self]

    def score(
        self, levels: Sequence[Tensor], proposals: Candidates, sizes: Tensor, ops: Ops
    ) -> ScoredRegions:
        regions, all_logits, activations = proposals, [], []
        for stage in self.stages:
            logits, deltas = stage.predict_boxes(levels, regions.boxes, ops)
            all_logits.append(logits)
            if stage is not self:
                regions = _refined(regions, logits, deltas, stage.box_spec, sizes, ops)
                activations.append(deltas.abs())
        logits = torch.stack(all_logits)
        if self.mean == "logits":
            scores = self.activate(logits.mean(0))
        else:
            scores = self.activate(logits).mean(0)
        return ScoredRegions(regions, scores, deltas, [logits, *activations])

    def masks(self, levels: Sequence[Tensor], found: Candidates, ops: Ops) -> Tensor:
        pooled: dict[specs.Pooler, Tensor] = {}
        masks = []
        for stage in self.stages:
            if stage.mask_spec is not None:
                if (pooler := stage.mask_spec.pooler) not in pooled:
                    pooled[pooler] = stage.pool_for_masks(levels, found.boxes, ops)
                masks.append(stage.masks_of(pooled[pooler], found, ops.static))
        return torch.stack(masks).mean(0)


def _refined(
    regions: Candidates,
    logits: Tensor,
    deltas: Tensor,
    spec: specs.BoxHead,
    sizes: Tensor,
    ops: Ops,
) -> Candidates:
    """Each region moved by its deltas, or those of its best class. None is dropped."""
    slots = torch.arange(deltas.shape[1], device=deltas.device).expand_as(regions.scores)
    rows = slots if spec.class_agnostic else slots * deltas.shape[2] + logits[..., :-1].argmax(-1)
    own = gather_rows(deltas.flatten(1, 2), rows)
    top = TopK(regions.scores, slots, regions.classes)
    return ops.decode(top, own, regions.boxes, spec.coder, sizes)
