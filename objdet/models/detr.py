"""DETR (Carion et al., 2020, "End-to-End Object Detection with Transformers").

It needs no anchors and no NMS: each query gives at most one detection.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from objdet import specs
from objdet.models.base import Network, Output, Request, max_of
from objdet.models.dense import select_best_class
from objdet.nn.backbones import build_backbone
from objdet.nn.layers import Conv, Layer, LayerNorm, Linear, nchw, nhwc
from objdet.nn.stages import Stage
from objdet.nn.transformer import Block, sine_positions
from objdet.ops import Ops
from objdet.ops.boxes import corners_around
from objdet.ops.candidates import Candidates, TopK, gather_rows


class Body(Stage):
    """Returns a token for each cell, in fp32 like the rest of the residual stream."""

    def __init__(self, spec: specs.Detr) -> None:
        super().__init__()
        self.backbone = build_backbone(spec.backbone, first_stage=3)
        self.projection = Conv(self.backbone.channels[-1], spec.width, 1)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (nhwc(self.projection(self.backbone(nchw(images))[-1])).flatten(1, 2).float(),)


class Encoder(Stage):
    quantisable = False

    def __init__(self, spec: specs.Detr) -> None:
        super().__init__()
        self.input_shapes = [(-1, -1, spec.width), (1, -1, spec.width)]
        self.blocks = nn.ModuleList(Block(spec, cross=False) for _ in range(spec.layers))

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor]:
        for block in self.blocks:
            x = block(x, positions)
        return (x,)


class Decoder(Stage):
    quantisable = False

    def __init__(self, spec: specs.Detr) -> None:
        super().__init__()
        self.input_shapes = [(-1, -1, spec.width), (1, -1, spec.width)]
        self.queries = Layer(spec.queries, spec.width, bias=False, precise=True)
        self.blocks = nn.ModuleList(Block(spec, cross=True) for _ in range(spec.layers))

    def forward(self, memory: Tensor, positions: Tensor) -> tuple[Tensor]:
        *_, last = self.layers(memory, positions)
        return (last,)

    def layers(self, memory: Tensor, positions: Tensor) -> Iterator[Tensor]:
        """The queries after each block. Training puts a loss on all of them."""
        keys = memory + positions
        x = torch.zeros_like(self.queries.weight).expand(memory.shape[0], -1, -1)
        for block in self.blocks:
            x = block(x, self.queries.weight, keys, memory)
            yield x


class Predictor(Stage):
    """Each query's class logits and box, in fp32: in bf16, a box would be coarser than a pixel."""

    quantisable = False

    def __init__(self, width: int, softmax_width: int) -> None:
        super().__init__()
        self.input_shapes = [(-1, -1, width)]
        self.norm = LayerNorm(width)
        self.classifier = Linear(width, softmax_width, precise=True).per_class(background=True)
        self.boxes = nn.Sequential(
            Linear(width, width, "relu", precise=True),
            Linear(width, width, "relu", precise=True),
            Linear(width, 4, precise=True),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.norm(x)
        return self.classifier(x), self.boxes(x).sigmoid()


class QueryHeads(NamedTuple):
    """`logits` is [batch, queries, outputs].

    `boxes` is [batch, queries, 4]: centre x, centre y, width and height over the image's size.
    `masks` gives the [batch, n, rows, columns] logits of the queries at [batch, n] indices.
    """

    logits: Tensor
    boxes: Tensor
    masks: Callable[[Tensor], Tensor] | None = None


class Detr(Network):
    def __init__(self, spec: specs.Detr, model: specs.ModelSpec) -> None:
        super().__init__(model)
        self.width = spec.width
        self.body = Body(spec)
        self.stride = self.body.backbone.strides[-1]
        self.encoder = Encoder(spec)
        self.decoder = Decoder(spec)
        self.predictor = Predictor(self.width, self.softmax_width)

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> QueryHeads:
        return QueryHeads(*self.predictor(*self.decoder(*self.encode(images))))

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's output for each cell, and the cells' positions."""
        rows, columns = ((side + self.stride - 1) // self.stride for side in images.shape[1:3])
        positions = sine_positions(rows, columns, self.width, images.device)
        (tokens,) = self.body(images)
        (memory,) = self.encoder(tokens, positions)
        return memory, positions

    def decode(self, heads: QueryHeads, request: Request, limit: int, ops: Ops) -> Output:
        scores = heads.logits.softmax(-1)[..., : self.classes]
        top = select_best_class(scores, request.min_scores, scores.shape[1], ops)
        return decode_queries(heads, top, request, limit, ops)


def decode_queries(heads: QueryHeads, top: TopK, request: Request, limit: int, ops: Ops) -> Output:
    """NMS removes nothing here unless the call has set an `iou_threshold`."""
    normalised = gather_rows(heads.boxes.float(), top.indices)
    corners = corners_around(normalised[..., :2], normalised[..., 2:])
    boxes = corners * request.sizes.repeat(1, 2)[:, None]
    found = request.suppress(Candidates(*top, boxes), limit, ops)
    activations, masks = [heads.logits, heads.boxes], None
    if heads.masks is not None:
        masks = heads.masks(found.indices)
        activations.append(masks)
    return Output(max_of(*activations), found.boxes, found.scores, found.classes, masks)
