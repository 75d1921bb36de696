"""The anchor-free YOLOs. Each cell predicts class logits and its distances to a box's four sides.

Masks are YOLACT's, without the tanh: prototypes weighted by a cell's coefficients.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from objdet import specs
from objdet.models.base import Floats, Network, Output, Request, max_of, window_around
from objdet.models.dense import DenseDecoder
from objdet.nn.graph import GraphNetwork, build_conv
from objdet.nn.heads import Deferred, PerAnchor, Tower, by_anchor
from objdet.nn.layers import nchw, nhwc
from objdet.nn.stages import Stage
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid, Grid
from objdet.ops.candidates import EMPTY, Candidates
from objdet.ops.resize import Placement
from objdet.results import Mask
from objdet.results.letterbox import letterboxed_mask
from objdet.specs.yolo import Branch, Prototypes

# As many as the original keeps, so that a call which asks for NMS has some to spare.
_ONE_TO_ONE_PAIRS = 300


class BodyMaps(NamedTuple):
    levels: list[Tensor]
    logits: list[Tensor]


class Body(Stage):
    """The backbone, the neck and the class branch of the head."""

    named_outputs = BodyMaps
    has_few_shapes = True
    keeps_int8_peaks = True

    def __init__(self, spec: specs.Yolo, classes: int) -> None:
        super().__init__()
        self.levels, self.side = len(spec.strides), 2 * max(spec.strides)
        self.layers = GraphNetwork(spec.body, spec.body.outputs[self.levels :], classes)

    def example_shapes(self) -> list[list[int]]:
        return [[1, self.side, self.side, 3]]

    def forward(self, images: Tensor) -> BodyMaps:
        maps = [nhwc(x) for x in self.layers(nchw(images))]
        return BodyMaps(maps[: self.levels], maps[self.levels :])


class ProtoNet(Stage):
    """From levels of h x w cells at the finest to [batch, h + 1, (w + 1) * 4, prototypes]."""

    # Each window is a new shape, for which int8 takes longer to prepare than it saves.
    quantisable = False

    def __init__(self, spec: Prototypes, strides: Sequence[int]) -> None:
        super().__init__()
        self.layers, self.output = GraphNetwork(spec.graph), build_conv(spec.output)
        self.input_shapes = [(-1, -1, -1, channels) for channels in spec.graph.inputs]
        self.strides = strides[: len(self.input_shapes)]

    def example_shapes(self) -> list[list[int]]:
        sides = [2 * max(self.strides) // stride for stride in self.strides]
        return [[1, n, n, shape[3]] for n, shape in zip(sides, self.input_shapes, strict=True)]

    def forward(self, *levels: Tensor) -> tuple[Tensor]:
        (corners,) = self.layers(*map(nchw, levels))
        pixels = nhwc(corners).unflatten(3, (4, -1)).flatten(2, 3)
        return (nhwc(self.output(nchw(pixels))),)


class YoloHeads(NamedTuple):
    """`logits` is [batch, cells, classes], each class under a sigmoid."""

    grid: Grid
    logits: Tensor
    distances: PerAnchor
    coefficients: PerAnchor | None
    levels: list[Tensor]


def _towers(branches: Sequence[Branch], precise: bool) -> nn.ModuleList:
    return nn.ModuleList(
        Tower([build_conv(conv) for conv in inner], build_conv(last, precise), last.outputs)
        for *inner, last in branches
    )


class Yolo(Network):
    takes_bytes = True
    has_light_decoder = True

    def __init__(self, spec: specs.Yolo, model: specs.ModelSpec) -> None:
        super().__init__(model)
        self.spec = spec
        points = specs.Anchors(strides=spec.strides, sizes=((1,),), ratios=((1,),), offset=0.5)
        self.points = AnchorGrid(points)
        self.coder = specs.BoxCoder(distance_bins=spec.bins, cap="none", clip=False)
        self.body = Body(spec, self.classes)
        self.boxes = _towers(spec.boxes, precise=True)
        if spec.prototypes is not None:
            self.coefficients = _towers(spec.prototypes.coefficients, precise=False)
            self.protonet = ProtoNet(spec.prototypes, spec.strides)

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> YoloHeads:
        levels, logits = self.body(images)
        grid = self.points(images, levels)
        return YoloHeads(
            grid,
            by_anchor(logits, self.classes),
            Deferred(list(self.boxes), levels, grid),
            Deferred(list(self.coefficients), levels, grid) if self.has_masks else None,
            levels,
        )

    def decode(self, heads: YoloHeads, request: Request, limit: int, ops: Ops) -> Output:
        spec = self.spec
        decoder = DenseDecoder(
            self.coder,
            max(limit, _ONE_TO_ONE_PAIRS) if spec.one_to_one else spec.top_k,
            best_class_only=not (spec.one_to_one or request.validation),
        )
        # A sigmoid keeps the order, so only the survivors need one.
        request = request._replace(min_scores=request.min_scores.logit())
        found, distances = decoder([heads.logits], heads.distances, heads.grid, request, limit, ops)
        activations, masks = [heads.logits, distances.abs()], None
        if heads.coefficients is not None:
            coefficients = heads.coefficients.at(found, ops.static)
            masks = self.mask_logits(heads.levels, coefficients, found, ops.static)
            activations.append(masks)
        scores = found.scores.sigmoid()
        return Output(max_of(*activations), found.boxes, scores, found.classes, masks)

    def mask_logits(
        self, levels: Sequence[Tensor], coefficients: Tensor, found: Candidates, dense: bool
    ) -> Tensor:
        """[batch, slots, rows, columns] over the padded input. Only those near a box are right."""
        assert self.spec.prototypes is not None
        levels = levels[: len(self.spec.prototypes.graph.inputs)]
        if dense:
            return self._assemble(levels, coefficients)
        rows, columns = levels[0].shape[1:3]
        boxes = found.boxes[found.scores > EMPTY] / self.spec.strides[0]
        if len(boxes) == 0:
            return coefficients.new_zeros(*found.scores.shape, 2 * rows, 2 * columns)

        # Every level must be cut at whole cells, and two resizes read one more cell around a box.
        multiple, reach = rows // levels[-1].shape[1], self.spec.prototypes.reach + 1
        (x1, y1), (x2, y2) = boxes[:, :2].amin(0).tolist(), boxes[:, 2:].amax(0).tolist()
        top, bottom = window_around(y1, y2, reach, rows, multiple)
        left, right = window_around(x1, x2, reach, columns, multiple)
        windows = [
            level[:, top // n : bottom // n, left // n : right // n].contiguous()
            for level in levels
            for n in [rows // level.shape[1]]
        ]
        margins = 2 * left, 2 * (columns - right), 2 * top, 2 * (rows - bottom)
        logits = self._assemble(windows, coefficients)
        return nn.functional.pad(logits, margins) if any(margins) else logits

    def _assemble(self, levels: Sequence[Tensor], coefficients: Tensor) -> Tensor:
        (pixels,) = self.protonet(*levels)
        batch, rows, _, count = pixels.shape
        in_rows = pixels.view(batch, rows, -1, 2, 2 * count).transpose(2, 3)
        prototypes = in_rows.float(memory_format=torch.contiguous_format).reshape(batch, -1, count)
        logits = torch.unflatten(coefficients @ prototypes.transpose(1, 2), 2, (2 * rows, -1))
        # The pixels around the outermost corners lie partly outside the map.
        return logits[..., 1:-1, 1:-1]

    def place_mask(self, grid: Floats, box: Floats, placement: Placement) -> Mask | None:
        content = *placement.corner, *placement.size
        return letterboxed_mask(grid, box, placement.photo, placement.canvas, content)
