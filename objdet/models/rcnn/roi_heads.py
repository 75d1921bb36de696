"""The second stage: each proposal's class and box, then each detection's mask."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from objdet import specs
from objdet.models.base import Floats, Output, Request, max_of
from objdet.nn.layers import Conv, Deconv, Linear, MapLinear, conv_stack, nchw, nhwc
from objdet.nn.stages import Stage
from objdet.ops import Ops
from objdet.ops.candidates import EMPTY, Candidates, gather_rows
from objdet.ops.resize import Placement
from objdet.results import Mask

# Bounds the mask head's memory, however many detections are asked for.
_MASKS_AT_ONCE = 50


class Surroundings(NamedTuple):
    """What RoI heads must fit: the pyramid that they read, and the model's classes."""

    channels: int
    finest_stride: int
    classes: int
    softmax_width: int


class BoxHead(Stage):
    """From [regions, side, side, channels] pooled features to class logits and deltas.

    With `every_class`, the classes that are never reported keep their deltas too.
    """

    def __init__(self, spec: specs.BoxHead, around: Surroundings, every_class: bool) -> None:
        super().__init__()
        side, widths, inputs = spec.pooler.size, spec.linears, around.channels
        softmax_width = around.softmax_width
        classes = softmax_width - 1 if every_class else around.classes
        self.input_shapes = [(-1, side, side, inputs)]
        self.convs = conv_stack(inputs, spec.convs, spec.norm)
        self.linears = nn.Sequential(
            MapLinear((inputs, *spec.convs)[-1], side, widths[0]),
            *(Linear(*pair, "relu") for pair in pairwise(widths)),
        )
        self.classifier = Linear(widths[-1], softmax_width, precise=True).per_class(background=True)
        self.deltas = Linear(widths[-1], 4 if spec.class_agnostic else 4 * classes, precise=True)
        if not spec.class_agnostic:
            self.deltas.per_class(fields=4, unused=every_class)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        x = self.linears(nhwc(self.convs(nchw(pooled))).flatten(1))
        return self.classifier(x), self.deltas(x)


class MaskHead(Stage):
    """From pooled NHWC features to the features of each cell's four mask pixels."""

    def __init__(self, spec: specs.MaskHead, inputs: int) -> None:
        super().__init__()
        self.input_shapes = [(-1, spec.pooler.size, spec.pooler.size, inputs)]
        self.convs = conv_stack(inputs, spec.convs, spec.norm)
        self.upsample = Deconv((inputs, *spec.convs)[-1], spec.upsample_channels)

    def forward(self, pooled: Tensor) -> tuple[Tensor]:
        return (nhwc(self.upsample(self.convs(nchw(pooled)))),)


class BoxPredictions(NamedTuple):
    """[batch, regions, softmax width] logits, and [batch, regions, classes or 1, 4] deltas."""

    logits: Tensor
    deltas: Tensor


class ScoredRegions(NamedTuple):
    """`scores` is [batch, regions, softmax width]. `activations` show an overflow."""

    regions: Candidates
    scores: Tensor
    deltas: Tensor
    activations: list[Tensor]


class RoIHeads(nn.Module):
    """Levels are NHWC maps, and boxes [batch, regions, 4] of x1, y1, x2, y2 in input pixels."""

    def __init__(
        self, spec: specs.CascadeStage, around: Surroundings, every_class: bool = False
    ) -> None:
        super().__init__()
        self.box_spec, self.mask_spec = spec.box_head, spec.mask_head
        self.finest_stride, self.classes = around.finest_stride, around.classes
        self.box_head = BoxHead(spec.box_head, around, every_class)
        if (head := spec.mask_head) is not None:
            self.mask_head = MaskHead(head, around.channels)
            self.mask_logits = Conv(
                head.upsample_channels, 1 if head.class_agnostic else self.classes, 1
            )
            self.mask_logits.fusable = False
            if not head.class_agnostic:
                self.mask_logits.per_class()

    def forward(
        self,
        levels: Sequence[Tensor],
        proposals: Candidates,
        request: Request,
        limit: int,
        ops: Ops,
    ) -> Output:
        spec = self.box_spec
        regions, scores, deltas, activations = self.score(levels, proposals, request.sizes, ops)
        scores = scores[..., : self.classes] * (regions.scores > EMPTY)[..., None]
        top = ops.select(scores, request.min_scores, scores.shape[1] * self.classes)
        pairs = top.indices if spec.class_agnostic else top.indices * self.classes + top.classes
        deltas = gather_rows(deltas.flatten(1, 2), pairs)
        found = ops.decode(top, deltas, regions.boxes, spec.coder, request.sizes)
        found = request.suppress(found, limit, ops)

        activations, masks = [*activations, deltas.abs()], None
        if self.mask_spec is not None:
            masks = self.masks(levels, found, ops)
            activations.append(masks)
        return Output(max_of(*activations), found.boxes, found.scores, found.classes, masks)

    def score(
        self, levels: Sequence[Tensor], proposals: Candidates, sizes: Tensor, ops: Ops
    ) -> ScoredRegions:
        logits, deltas = self.predict_boxes(levels, proposals.boxes, ops)
        return ScoredRegions(proposals, self.activate(logits), deltas, [logits])

    def activate(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.box_spec.activation == "softmax" else logits.sigmoid()

    def predict_boxes(self, levels: Sequence[Tensor], boxes: Tensor, ops: Ops) -> BoxPredictions:
        pooled = ops.roi_align(levels, boxes, self.box_spec.pooler, self.finest_stride)
        logits, deltas = self.box_head(pooled)
        regions = boxes.shape[:2]
        return BoxPredictions(logits.float().view(*regions, -1), deltas.view(*regions, -1, 4))

    def pool_for_masks(self, levels: Sequence[Tensor], boxes: Tensor, ops: Ops) -> Tensor:
        assert self.mask_spec is not None
        return ops.roi_align(levels, boxes, self.mask_spec.pooler, self.finest_stride)

    def predict_masks(self, pooled: Tensor, classes: Tensor) -> Tensor:
        """[regions, 2 * side, 2 * side] logits. Only each region's own class is computed."""
        side = pooled.shape[1]
        (features,) = self.mask_head(pooled)
        if len(self.mask_logits.bias) == 1:
            classes = torch.zeros_like(classes)
        weight, bias = self.mask_logits.weight[classes], self.mask_logits.bias[classes]
        pixels = features.reshape(-1, 4 * side * side, weight.shape[1]).to(weight.dtype)
        logits: Tensor = (pixels @ weight[..., 0]).float() + bias[:, None, None]
        return logits.view(-1, side, side, 2, 2).transpose(2, 3).reshape(-1, 2 * side, 2 * side)

    def masks(self, levels: Sequence[Tensor], found: Candidates, ops: Ops) -> Tensor:
        """[batch, slots, side, side] probabilities."""
        return self.masks_of(self.pool_for_masks(levels, found.boxes, ops), found, ops.static)

    def masks_of(self, pooled: Tensor, found: Candidates, static: bool) -> Tensor:
        side, classes = 2 * pooled.shape[1], found.classes.flatten()
        if static:
            masks = self.predict_masks(pooled, classes).sigmoid()
        else:
            masks = found.scores.new_zeros(len(pooled), side, side)
            filled = (found.scores.flatten() > EMPTY).nonzero()[:, 0]
            for start in range(0, len(filled), _MASKS_AT_ONCE):
                chunk = filled[start : start + _MASKS_AT_ONCE]
                masks[chunk] = self.predict_masks(pooled[chunk], classes[chunk]).sigmoid()
        return masks.reshape(*found.scores.shape, side, side)

    def place_mask(self, grid: Floats, box: Floats, placement: Placement) -> Mask:
        height, width = placement.photo
        spec = self.mask_spec
        assert spec is not None
        if spec.whole_pixels:
            centre, half = (box[2:] + box[:2]) / 2, (box[2:] - box[:2]) / 2
            half *= (len(grid) + 2) / len(grid)
            box = np.concatenate([np.trunc(centre - half), np.trunc(centre + half) + 1])
            # The grown box holds the grid and a ring of zeros, which a Mask implies.
            ring = (box[2:] - box[:2]) / (len(grid) + 2)
            box += np.concatenate([ring, -ring])
        grid = grid.astype(np.float32)
        return Mask.from_grid(grid, box, width=width, height=height, threshold=spec.threshold)
