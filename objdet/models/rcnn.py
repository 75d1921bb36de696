"""Faster R-CNN and Mask R-CNN on a feature pyramid."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from objdet import specs
from objdet.models.base import Floats, Network, Output, Request, peak_of, select_per_level
from objdet.nn.backbones.resnet import ResNet
from objdet.nn.fpn import FPN
from objdet.nn.layers import Conv, Deconv, Linear, MapLinear, Stage, conv_stack, nchw, nhwc
from objdet.nn.tower import by_anchor
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid
from objdet.ops.candidates import EMPTY, Candidates, take_rows
from objdet.ops.select import no_floor
from objdet.results.masks import Mask

# Bounds the mask head's memory, however many detections are asked for.
_MASKS_AT_ONCE = 50


class Body(Stage):
    """Returns the pyramid's levels, then their objectness logits, then their proposal deltas."""

    def __init__(self, spec: specs.RCNN, per_cell: int) -> None:
        super().__init__()
        self.trunk = ResNet(spec.trunk, spec.pyramid.first_stage)
        self.fpn = FPN(spec.pyramid, self.trunk.channels)
        self.tower = conv_stack(spec.pyramid.channels, spec.proposals.convs)
        self.objectness = Conv(spec.proposals.convs[-1], per_cell, 1)
        self.deltas = Conv(spec.proposals.convs[-1], per_cell * 4, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        levels = self.fpn(self.trunk(nchw(images)))
        hidden = [self.tower(level) for level in levels]
        return tuple(map(nhwc, [*levels, *map(self.objectness, hidden), *map(self.deltas, hidden)]))


class BoxHead(Stage):
    """From pooled NHWC features to class logits and deltas."""

    def __init__(self, spec: specs.BoxHead, inputs: int, classes: int, softmax_width: int) -> None:
        super().__init__()
        side, widths = spec.pooler.size, spec.linears
        self.input_shapes = [(-1, side, side, inputs)]
        self.convs = conv_stack(inputs, spec.convs)
        self.linears = nn.Sequential(
            MapLinear((inputs, *spec.convs)[-1], side, widths[0]),
            *(Linear(*pair, "relu") for pair in pairwise(widths)),
        )
        self.classifier = Linear(widths[-1], softmax_width, precise=True).per_class(background=True)
        self.deltas = Linear(widths[-1], 4 if spec.class_agnostic else 4 * classes, precise=True)
        if not spec.class_agnostic:
            self.deltas.per_class(fields=4)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        x = self.linears(nhwc(self.convs(nchw(pooled))).flatten(1))
        return self.classifier(x), self.deltas(x)


class MaskHead(Stage):
    """From pooled NHWC features to the features of each cell's four mask pixels."""

    def __init__(self, spec: specs.MaskHead, inputs: int) -> None:
        super().__init__()
        self.input_shapes = [(-1, spec.pooler.size, spec.pooler.size, inputs)]
        self.convs = conv_stack(inputs, spec.convs)
        self.upsample = Deconv((inputs, *spec.convs)[-1], spec.upsample_channels)

    def forward(self, pooled: Tensor) -> tuple[Tensor]:
        return (nhwc(self.upsample(self.convs(nchw(pooled)))),)


class RCNN(Network):
    def __init__(self, model: specs.ModelSpec) -> None:
        super().__init__(model)
        assert isinstance(model.network, specs.RCNN)
        self.spec = spec = model.network
        width = spec.pyramid.channels
        self.finest_stride = 4 << spec.pyramid.first_stage
        self.anchors = AnchorGrid(spec.proposals.anchors)
        self.body = Body(spec, self.anchors.per_cell[0])
        self.box_head = BoxHead(spec.box_head, width, self.classes, self.softmax_width)
        if (head := spec.mask_head) is not None:
            self.has_masks = True
            self.mask_head = MaskHead(head, width)
            self.mask_logits = Conv(
                head.upsample_channels, 1 if head.class_agnostic else self.classes, 1
            )
            self.mask_logits.exposed = True
            if not head.class_agnostic:
                self.mask_logits.per_class()

    def forward(self, images: Tensor, request: Request, limit: int, ops: Ops) -> Output:
        outputs = self.body(images)
        count = len(outputs) // 3
        levels, objectness = outputs[:count], outputs[count : 2 * count]
        moves = by_anchor(outputs[2 * count :], 4)
        proposals = self._propose(images, objectness, moves, request, ops)

        head = self.spec.box_head
        batch, slots = proposals.scores.shape
        pooled = ops.roi_align(levels, proposals.boxes, head.pooler, self.finest_stride)
        logits, deltas = self.box_head(pooled)
        logits = logits.float().view(batch, slots, -1)
        scores = logits.softmax(-1) if head.activation == "softmax" else logits.sigmoid()
        scores = scores[..., : self.classes] * (proposals.scores > EMPTY)[..., None]
        picks = ops.select(scores, request.min_score, slots * self.classes, request.allowed)
        pairs = picks.rows if head.class_agnostic else picks.rows * self.classes + picks.classes
        picked = take_rows(deltas.reshape(batch, -1, 4), pairs)
        found = ops.decode(picks, picked, proposals.boxes, head.coder, request.sizes)
        found = ops.suppress(found, request.iou_threshold, limit)

        activations = [*objectness, moves.abs(), logits, picked.abs()]
        masks = None
        if self.spec.mask_head is not None:
            masks = self._masks(levels, found, self.spec.mask_head, ops)
            activations.append(masks)
        return Output(peak_of(*activations), found.boxes, found.scores, found.classes, masks)

    def _propose(
        self, images: Tensor, objectness: list[Tensor], moves: Tensor, request: Request, ops: Ops
    ) -> Candidates:
        spec = self.spec.proposals
        grid = self.anchors(images, objectness)
        tables = [by_anchor([level], 1) for level in objectness]
        picks = select_per_level(tables, grid, no_floor(images), spec.candidates, None, ops)
        # Proposals compete only within their level, so that stands in for the class.
        levels = sum((picks.rows >= first for first in grid.first_anchors[1:]), picks.classes)
        picks = picks._replace(classes=levels)
        found = ops.decode(picks, take_rows(moves, picks.rows), grid, spec.coder, request.sizes)
        overlap = torch.full_like(request.iou_threshold, spec.iou_threshold)
        return ops.suppress(found, overlap, spec.count)

    def _masks(
        self, levels: list[Tensor], found: Candidates, spec: specs.MaskHead, ops: Ops
    ) -> Tensor:
        side = spec.pooler.size
        pooled = ops.roi_align(levels, found.boxes, spec.pooler, self.finest_stride)
        classes = found.classes.flatten() * int(not spec.class_agnostic)

        def predict(pooled: Tensor, classes: Tensor) -> Tensor:
            (features,) = self.mask_head(pooled)
            # Only the detection's own class is ever read, so no other is computed.
            weight, bias = self.mask_logits.weight[classes], self.mask_logits.bias[classes]
            pixels = features.reshape(-1, 4 * side * side, weight.shape[1]).to(weight.dtype)
            logits: Tensor = (pixels @ weight[..., 0]).float() + bias[:, None, None]
            return logits.view(-1, side, side, 2, 2).transpose(2, 3).sigmoid()

        if ops.static:
            masks = predict(pooled, classes)
        else:
            masks = found.scores.new_zeros(len(pooled), side, 2, side, 2)
            filled = (found.scores.flatten() > EMPTY).nonzero()[:, 0]
            for start in range(0, len(filled), _MASKS_AT_ONCE):
                chunk = filled[start : start + _MASKS_AT_ONCE]
                masks[chunk] = predict(pooled[chunk], classes[chunk])
        return masks.reshape(*found.scores.shape, 2 * side, 2 * side)

    def place_mask(self, grid: Floats, box: Floats, width: int, height: int) -> Mask:
        spec = self.spec.mask_head
        assert spec is not None
        if spec.whole_pixels:
            centre, half = (box[2:] + box[:2]) / 2, (box[2:] - box[:2]) / 2
            half *= (len(grid) + 2) / len(grid)
            box = np.concatenate([np.trunc(centre - half), np.trunc(centre + half) + 1])
            # The grown box holds the grid and a ring of zeros, which a Mask implies.
            ring = (box[2:] - box[:2]) / (len(grid) + 2)
            box += np.concatenate([ring, -ring])
        x1, y1, x2, y2 = box.tolist()
        grid = grid.astype(np.float32)
        return Mask.from_grid(
            grid, (x1, y1, x2, y2), width=width, height=height, threshold=spec.threshold
        )
