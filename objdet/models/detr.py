"""DETR. It needs no anchors and no NMS: each query gives at most one detection."""

import torch
from torch import Tensor, nn

from objdet import specs
from objdet.models.base import Network, Output, Request, peak_of
from objdet.nn.backbones.resnet import ResNet
from objdet.nn.layers import Conv, Layer, LayerNorm, Linear, Stage, nchw, nhwc
from objdet.nn.transformer import Block, sine_positions
from objdet.ops import Ops
from objdet.ops.boxes import corners_around
from objdet.ops.candidates import Picks, take_rows

_STRIDE = 32


class Body(Stage):
    """Returns a token for each cell, in fp32 like the rest of the residual stream."""

    def __init__(self, spec: specs.Detr) -> None:
        super().__init__()
        self.trunk = ResNet(spec.trunk, first_stage=3)
        self.projection = Conv(self.trunk.channels[-1], spec.width, 1)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (nhwc(self.projection(self.trunk(nchw(images))[-1])).flatten(1, 2).float(),)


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
        keys = memory + positions
        x = torch.zeros_like(self.queries.weight).expand(memory.shape[0], -1, -1)
        for block in self.blocks:
            x = block(x, self.queries.weight, keys, memory)
        return (x,)


class Heads(Stage):
    """Each query's class scores, and its centre and size as shares of the image.

    They stay in fp32: in bf16, a share would be coarser than a pixel.
    """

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
        return self.classifier(x).softmax(-1), self.boxes(x).sigmoid()


class Detr(Network):
    def __init__(self, model: specs.ModelSpec) -> None:
        super().__init__(model)
        assert isinstance(model.network, specs.Detr)
        self.width = model.network.width
        self.body = Body(model.network)
        self.encoder = Encoder(model.network)
        self.decoder = Decoder(model.network)
        self.heads = Heads(self.width, self.softmax_width)

    def forward(self, images: Tensor, request: Request, limit: int, ops: Ops) -> Output:
        rows, columns = ((side + _STRIDE - 1) // _STRIDE for side in images.shape[1:3])
        positions = sine_positions(rows, columns, self.width, images.device)
        (tokens,) = self.body(images)
        (memory,) = self.encoder(tokens, positions)
        scores, shares = self.heads(*self.decoder(memory, positions))
        picks = best_class_per_query(scores[..., : self.classes], request, limit, ops)
        boxes = query_boxes(shares, picks, request)
        return Output(peak_of(scores, shares), boxes, picks.scores, picks.classes)


def best_class_per_query(scores: Tensor, request: Request, limit: int, ops: Ops) -> Picks:
    """The best `limit` queries, each under its likeliest class if that one is allowed."""
    scores, classes = scores.max(-1)
    picks = ops.select((scores * request.allowed[classes])[..., None], request.min_score, limit)
    return picks._replace(classes=classes.gather(1, picks.rows))


def query_boxes(shares: Tensor, picks: Picks, request: Request) -> Tensor:
    """The picked queries' corners in input pixels."""
    shares = take_rows(shares.float(), picks.rows)
    return corners_around(shares[..., :2], shares[..., 2:]) * request.sizes.repeat(1, 2)[:, None]
