"""RTMDet (Lyu et al., 2022, "An Empirical Study of Designing Real-Time Object Detectors").

Each cell predicts class logits and its distances to a box's four sides. In RTMDet-Ins it also
predicts the weights of a small network, which makes its mask from prototypes.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.models.base import Floats, Network, Output, Request, max_of
from objdet.models.dense import DenseDecoder
from objdet.nn.backbones import build_backbone
from objdet.nn.csp import unit
from objdet.nn.heads import Computed, Deferred, PerAnchor, Tower, by_anchor
from objdet.nn.layers import Conv, nchw, nhwc
from objdet.nn.pafpn import PAFPN
from objdet.nn.stages import Stage
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid, Grid, anchors_at
from objdet.ops.candidates import EMPTY, Candidates, TopK
from objdet.ops.resize import Placement
from objdet.results import Mask
from objdet.results.enlarged import enlarged_mask
from objdet.specs.layers import is_folded

_PROTOTYPE_UNITS = 4
# A mask's network gets its offsets from the detection in units of this many strides.
_OFFSET_STRIDES = 8
# Their inner layers then stay in the cache.
_MASKS_AT_ONCE = 8


def _units(spec: specs.RTMDet, depth: int) -> nn.Sequential:
    widths = pairwise([spec.neck.channels] + [spec.head.channels] * depth)
    return nn.Sequential(*(unit(spec.head.unit, *pair, 3) for pair in widths))


def _output(spec: specs.RTMDet, fields: int, relu: bool = False, precise: bool = False) -> Conv:
    head = spec.head
    inputs = head.channels if head.depth else spec.neck.channels
    return Conv(inputs, fields, head.output_kernel, "relu" if relu else "none", precise=precise)


def _towers(
    spec: specs.RTMDet, depth: int, fields: int, relu: bool = False, precise: bool = False
) -> nn.ModuleList:
    return nn.ModuleList(
        Tower(list(_units(spec, depth)), _output(spec, fields, relu, precise), fields)
        for _ in spec.head.strides
    )


class BodyMaps(NamedTuple):
    levels: list[Tensor]
    box_inputs: list[Tensor]
    logits: list[Tensor]


class Body(Stage):
    """The backbone, the neck, the class branch, and a box tower that must see whole maps."""

    named_outputs = BodyMaps
    has_few_shapes = True
    keeps_int8_peaks = True

    def __init__(self, spec: specs.RTMDet, classes: int) -> None:
        super().__init__()
        levels, depth = spec.head.strides, spec.head.depth
        self.backbone = build_backbone(spec.backbone, spec.neck.first_stage)
        self.neck = PAFPN(spec.neck, self.backbone.channels)
        self.class_towers = nn.ModuleList(_units(spec, depth) for _ in levels)
        self.classifiers = nn.ModuleList(_output(spec, classes).per_class() for _ in levels)
        self.has_one_tower = spec.masks is not None
        own_depth = 0 if self.has_one_tower or spec.defers_box_tower else depth
        self.box_towers = nn.ModuleList(_units(spec, own_depth) for _ in levels)

    def example_shapes(self) -> list[list[int]]:
        side = 2 * self.backbone.strides[-1]
        return [[1, side, side, 3]]

    def forward(self, images: Tensor) -> BodyMaps:
        maps = BodyMaps([], [], [])
        for index, level in enumerate(self.neck(self.backbone(nchw(images)))):
            features = self.class_towers[index](level)
            box_inputs = features if self.has_one_tower else self.box_towers[index](level)
            maps.levels.append(nhwc(level))
            maps.box_inputs.append(nhwc(box_inputs))
            maps.logits.append(nhwc(self.classifiers[index](features)))
        return maps


class ProtoNet(Stage):
    """From all levels to NHWC prototypes at the finest one's size."""

    has_few_shapes = True

    def __init__(self, spec: specs.RTMDet, prototypes: int) -> None:
        super().__init__()
        width, levels = spec.neck.channels, len(spec.head.strides)
        self.input_shapes = [(-1, -1, -1, width)] * levels
        self.fusion = Conv(levels * width, width, 1)
        self.convs = _units(spec, _PROTOTYPE_UNITS)
        self.output = Conv(spec.head.channels, prototypes, 1, precise=True)

    def forward(self, *levels: Tensor) -> tuple[Tensor]:
        finest, *coarser = map(nchw, levels)
        enlarged = [F.interpolate(x, size=finest.shape[2:], mode="bilinear") for x in coarser]
        return (nhwc(self.output(self.convs(self.fusion(torch.cat([finest, *enlarged], dim=1))))),)


class Exponentiated(NamedTuple):
    logarithms: PerAnchor

    def dense(self) -> Tensor:
        return self.logarithms.dense().exp()

    def at(self, top: TopK | Candidates, static: bool) -> Tensor:
        return self.logarithms.at(top, static).exp()


class RTMDetHeads(NamedTuple):
    """`logits` has a [batch, cells, classes] table for each level, each class under a sigmoid."""

    grid: Grid
    logits: list[Tensor]
    distances: PerAnchor
    levels: list[Tensor]


class RTMDet(Network):
    has_light_decoder = True

    def __init__(self, spec: specs.RTMDet, model: specs.ModelSpec) -> None:
        super().__init__(model)
        self.spec, head = spec, spec.head
        self.points = AnchorGrid(
            specs.Anchors(strides=head.strides, sizes=((1,),), ratios=((1,),), offset=head.offset)
        )
        self.body = Body(spec, self.classes)
        depth = head.depth if spec.defers_box_tower else 0
        self.boxes = _towers(spec, depth, 4, relu=head.distances == "relu", precise=True)
        if head.objectness:
            self.objectness = nn.ModuleList(_output(spec, 1) for _ in head.strides)
        if spec.masks is not None:
            fields = sum((inputs + 1) * outputs for inputs, outputs in spec.masks.layers)
            self.kernels = _towers(spec, head.depth, fields, precise=True)
            self.protonet = ProtoNet(spec, spec.masks.prototypes)
        self.decoder = DenseDecoder(spec.coder, spec.top_k)

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> RTMDetHeads:
        levels, box_inputs, logits = self.body(images)
        grid = self.points(images, levels)
        if self.spec.head.objectness:
            objectness = (
                nhwc(c(nchw(x))) for c, x in zip(self.objectness, box_inputs, strict=True)
            )
            logits = map(_geometric_mean, logits, objectness)
        distances: PerAnchor = Deferred(list(self.boxes), box_inputs, grid)
        if self.spec.head.distances == "exp":
            distances = Exponentiated(distances)
        return RTMDetHeads(grid, [by_anchor([x], self.classes) for x in logits], distances, levels)

    def decode(self, heads: RTMDetHeads, request: Request, limit: int, ops: Ops) -> Output:
        found, distances = self.decoder(
            heads.logits, heads.distances, heads.grid, request.for_logits(), limit, ops
        )
        activations, masks = [*heads.logits, distances.abs()], None
        if self.has_masks:
            masks = self.mask_logits(heads, found, ops.static)
            activations.append(masks)
        scores = found.scores.sigmoid()
        return Output(max_of(*activations), found.boxes, scores, found.classes, masks)

    def mask_logits(self, heads: RTMDetHeads, found: Candidates, static: bool) -> Tensor:
        """[batch, slots, rows, columns] over the whole input, above 0 within a mask."""
        spec, finest = self.spec.masks, heads.levels[0]
        assert spec is not None
        shape = (*found.scores.shape, *finest.shape[1:3])
        if not (static or (found.scores > EMPTY).any()):
            return found.scores.new_zeros(shape)
        kernels: PerAnchor = Deferred(list(self.kernels), heads.levels, heads.grid)
        if not is_folded(self.spec.head.unit.norm):
            kernels = Computed(kernels.dense())
        weights, biases = _mask_networks(kernels.at(found, static), spec)
        (prototypes,) = self.protonet(*heads.levels)

        # The first layer reads (the detection's point - the cell's) / a length. With the cell's
        # point as its input and the rest in its weights, all detections share one input.
        points, _, strides = anchors_at(heads.grid, found.indices)
        slopes = weights[0][..., :2] / (_OFFSET_STRIDES * strides[:, :, None])
        weights[0] = torch.cat([-slopes, weights[0][..., 2:]], dim=-1)
        biases[0] = biases[0] + (slopes * points[:, :, None]).sum(-1, keepdim=True)
        biases[-1] = biases[-1] - math.log(spec.threshold / (1 - spec.threshold))
        cells = _cell_points(prototypes, self.spec.head)
        inputs = torch.cat([cells, prototypes.float()], dim=3).flatten(1, 2).transpose(1, 2)

        if static:
            return _run_networks(inputs, weights, biases).view(shape)
        chunks = [
            _run_networks(inputs, [w[:, slots] for w in weights], [b[:, slots] for b in biases])
            for start in range(0, shape[1], _MASKS_AT_ONCE)
            for slots in [slice(start, start + _MASKS_AT_ONCE)]
        ]
        return torch.cat(chunks, dim=1).view(shape)

    def place_mask(self, grid: Floats, box: Floats, placement: Placement) -> Mask:
        (height, width), stride = placement.photo, self.spec.head.strides[0]
        y_factor, x_factor = 1 / (placement.size[0] / height), 1 / (placement.size[1] / width)
        rows, columns = (stride * cells for cells in grid.shape)
        # The original crosses the two factors, and its masks are to be matched.
        resized = math.ceil(rows * x_factor), math.ceil(columns * y_factor)
        return enlarged_mask(grid, stride, resized, width, height)


def _geometric_mean(logits: Tensor, others: Tensor) -> Tensor:
    """The logit of the geometric mean of two sigmoids."""
    return (logits.float().sigmoid() * others.float().sigmoid()).sqrt().logit(eps=1e-5)


def _mask_networks(kernels: Tensor, spec: specs.DynamicMasks) -> tuple[list[Tensor], list[Tensor]]:
    """Each layer's [batch, slots, outputs, inputs] weights, and its [..., outputs, 1] biases."""
    shapes = [(outputs, inputs) for inputs, outputs in spec.layers]
    shapes += [(outputs, 1) for _, outputs in spec.layers]
    parts = kernels.split([math.prod(shape) for shape in shapes], dim=2)
    tensors = [torch.unflatten(part, 2, shape) for part, shape in zip(parts, shapes, strict=True)]
    return tensors[: len(spec.layers)], tensors[len(spec.layers) :]


def _cell_points(like: Tensor, head: specs.RTMDetHead) -> Tensor:
    """[batch, rows, columns, 2]: x and y of each of the finest level's cells."""
    ys, xs = (
        (torch.arange(side, dtype=torch.float32, device=like.device) + head.offset)
        * head.strides[0]
        for side in like.shape[1:3]
    )
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=2).expand(len(like), -1, -1, -1)


def _run_networks(inputs: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
    """From each image's [batch, channels, cells] to its detections' [batch, slots, 1, cells]."""
    x = torch.unflatten(weights[0].flatten(1, 2) @ inputs, 1, (-1, weights[0].shape[2]))
    x = x.add_(biases[0])
    for weight, bias in zip(weights[1:], biases[1:], strict=True):
        x = (weight @ x.relu_()).add_(bias)
    return x
