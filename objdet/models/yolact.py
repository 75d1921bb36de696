"""YOLACT and YOLACT++ (Bolya et al., 2019 and 2020).

A mask is a sum of prototypes, which span the image, weighted by its anchor's coefficients.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.models.base import (
    Floats,
    Network,
    Output,
    Request,
    max_of,
    whole_image_mask,
    window_around,
)
from objdet.models.dense import DenseDecoder
from objdet.nn.backbones import build_backbone
from objdet.nn.fpn import FPN
from objdet.nn.heads import PerAnchor, Tower, by_anchor
from objdet.nn.layers import Conv, conv_stack, nchw, nhwc
from objdet.nn.stages import Stage
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid, Grid
from objdet.ops.candidates import EMPTY, Candidates
from objdet.ops.resize import Placement
from objdet.results.masks import Mask

# A prototype depends on cells of the finest level up to this far away.
_PROTOTYPE_REACH = 4


class BodyMaps(NamedTuple):
    levels: list[Tensor]
    features: list[Tensor]
    logits: list[Tensor]


class Body(Stage):
    """The backbone, the neck, the head's shared convolution and its classifier."""

    named_outputs = BodyMaps

    def __init__(self, spec: specs.Yolact, per_cell: int, softmax_width: int) -> None:
        super().__init__()
        self.backbone = build_backbone(spec.backbone, spec.neck.first_stage)
        self.neck = FPN(spec.neck, self.backbone.channels)
        self.shared = Conv(spec.neck.channels, 256, 3, "relu")
        self.classifier = Conv(256, per_cell * softmax_width, 3)
        self.classifier.per_class(per_cell, background=True)

    def forward(self, images: Tensor) -> BodyMaps:
        levels = self.neck(self.backbone(nchw(images)))
        features = [self.shared(level) for level in levels]
        logits = [nhwc(self.classifier(x)) for x in features]
        return BodyMaps([nhwc(x) for x in levels], [nhwc(x) for x in features], logits)


class ProtoNet(Stage):
    def __init__(self, inputs: int, prototypes: int) -> None:
        super().__init__()
        self.input_shapes = [(-1, -1, -1, inputs)]
        self.convs = conv_stack(inputs, [256] * 3)
        self.fine = Conv(256, 256, 3, "relu")
        self.output = Conv(256, prototypes, 1, "relu")

    def forward(self, finest: Tensor) -> tuple[Tensor]:
        x = F.interpolate(self.convs(nchw(finest)), scale_factor=2.0, mode="bilinear")
        return (nhwc(self.output(self.fine(x))),)


class Rescorer(nn.Module):
    """Predicts, for every class, how well a mask would overlap the true one."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        widths = pairwise([1, 8, 16, 32, 64, 128])
        self.convs = nn.Sequential(*(Conv(*io, 3, "relu", stride=2, padding=0) for io in widths))
        self.output = Conv(128, classes, 1, "relu").per_class()

    def forward(self, masks: Tensor, classes: Tensor) -> Tensor:
        overlaps: Tensor = self.output(self.convs(nchw(masks.flatten(0, 1)[..., None])))
        return overlaps.amax((2, 3)).gather(1, classes.reshape(-1, 1)).view_as(classes).float()


class YolactHeads(NamedTuple):
    """`logits` is [batch, anchors, softmax width], the background last.

    The coefficients come before their tanh. The prototypes are `protonet(finest)`.
    """

    grid: Grid
    logits: Tensor
    deltas: PerAnchor
    coefficients: PerAnchor
    finest: Tensor


class Yolact(Network):
    def __init__(self, spec: specs.Yolact, model: specs.ModelSpec) -> None:
        super().__init__(model)
        self.anchors = AnchorGrid(spec.anchors)
        per_cell = self.anchors.per_cell[0]
        self.body = Body(spec, per_cell, self.softmax_width)
        self.deltas = Tower([], Conv(256, per_cell * 4, 3, precise=True), 4)
        self.coefficients = Tower([], Conv(256, per_cell * spec.prototypes, 3), spec.prototypes)
        self.protonet = ProtoNet(spec.neck.channels, spec.prototypes)
        self.rescorer = Rescorer(self.classes) if spec.rescore else None
        self.decoder = DenseDecoder(spec.coder, spec.top_k, fast_nms=True)

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> YolactHeads:
        maps = self.body(images)
        grid = self.anchors(images, maps.features)
        return YolactHeads(
            grid,
            by_anchor(maps.logits, self.softmax_width),
            self.deltas.defer(maps.features, grid),
            self.coefficients.defer(maps.features, grid),
            maps.levels[0],
        )

    def decode(self, heads: YolactHeads, request: Request, limit: int, ops: Ops) -> Output:
        scores = heads.logits.float().softmax(-1)[..., : self.classes]
        # The original's threshold applies to an anchor's best class; its others may score lower.
        scores = scores * (scores.amax(-1, keepdim=True) > request.eval_min_score)
        found, deltas = self.decoder([scores], heads.deltas, heads.grid, request, limit, ops)

        coefficients = heads.coefficients.at(found, ops.static).tanh()
        masks = self.assemble_masks(heads.finest, coefficients, found, request.sizes, ops.static)
        activations, mask_scores = [heads.logits, deltas.abs(), masks], None
        if self.rescorer is not None:
            mask_scores = found.scores.clamp(min=0) * self.rescorer(masks, found.classes)
            activations.append(mask_scores)
        largest = max_of(*activations)
        return Output(largest, found.boxes, found.scores, found.classes, masks, mask_scores)

    def assemble_masks(
        self, finest: Tensor, coefficients: Tensor, found: Candidates, sizes: Tensor, dense: bool
    ) -> Tensor:
        """Probabilities over the whole image, zero beyond one cell around each box."""
        covered = []
        for axis, side in enumerate((2 * finest.shape[2], 2 * finest.shape[1])):
            within = covered_cells(found.boxes[..., axis::2] / sizes[:, None, axis, None], side)
            covered.append(within & (found.scores > EMPTY)[..., None])
        columns, rows = covered

        def assemble(cells: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
            (prototypes,) = self.protonet(cells)
            logits: Tensor = coefficients @ prototypes.flatten(1, 2).float().transpose(1, 2)
            masks = torch.unflatten(logits.sigmoid_(), 2, prototypes.shape[1:3])
            return masks.mul_(rows[..., None]).mul_(columns[..., None, :])

        if dense:
            return assemble(finest, rows, columns)
        masks = coefficients.new_zeros(*rows.shape, columns.shape[-1])
        if rows.any() and columns.any():
            (top, bottom), (left, right) = _window(rows), _window(columns)
            down, across = slice(2 * top, 2 * bottom), slice(2 * left, 2 * right)
            window = finest[:, top:bottom, left:right].contiguous()
            masks[..., down, across] = assemble(window, rows[..., down], columns[..., across])
        return masks

    def place_mask(self, grid: Floats, box: Floats, placement: Placement) -> Mask:
        height, width = placement.photo
        corners = box / (width, height, width, height) * (grid.shape[::-1] * 2)
        cells = (corners + np.array([-1, -1, 1, 1])).clip(0, max(grid.shape)).astype(int).tolist()
        return whole_image_mask(grid, cells, width, height, 0.5)


def covered_cells(spans: Tensor, side: int) -> Tensor:
    """[..., side]: the cells within one of [..., 2] spans, which are fractions of an axis."""
    low, high = (spans * side).unbind(-1)
    cells = torch.arange(side, device=spans.device)
    return (cells >= low[..., None] - 1) & (cells < high[..., None] + 1)


def _window(covered: Tensor) -> tuple[int, int]:
    """Along one axis, the cells of the finest level that the covered prototypes depend on."""
    used = covered.flatten(0, 1).any(0).nonzero()
    low, high = int(used[0]) // 2, int(used[-1]) // 2
    return window_around(low, high, _PROTOTYPE_REACH, covered.shape[-1] // 2)
