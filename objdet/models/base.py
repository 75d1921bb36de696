"""What goes into a network's forward, and what comes out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from objdet.ops import Ops
from objdet.ops.candidates import Candidates
from objdet.ops.resize import Placement
from objdet.results.masks import Mask
from objdet.specs import ModelSpec, SoftNms

Floats = NDArray[np.float32]
# Windows grow in steps, since a backend prepares its kernels anew for every shape.
_WINDOW_STEP = 8


class Request(NamedTuple):
    """One call's settings. They are device tensors, since a CUDA graph freezes Python numbers.

    `sizes` is [batch, 2]: each image's width and height before padding. `min_scores` is [classes],
    with 1 for a class that is not wanted. The next are single values, as in `Thresholds`.
    `soft_nms` has its spec, and the `min_scores` that hold after it.
    """

    sizes: Tensor
    min_scores: Tensor
    eval_min_score: Tensor
    iou_threshold: Tensor
    merge_classes: Tensor | None = None
    validation: bool = False
    soft_nms: tuple[SoftNms, Tensor] | None = None
    scores_are_logits: bool = False

    def for_logits(self) -> "Request":
        """A sigmoid keeps the order, so selection can do without it."""
        return self._replace(min_scores=self.min_scores.logit(), scores_are_logits=True)

    def with_soft_nms(self, spec: SoftNms) -> "Request":
        """Only what passes the origin's own threshold enters, however low its score may end."""
        entering = torch.maximum(self.min_scores, self.eval_min_score)
        return self._replace(min_scores=entering, soft_nms=(spec, self.min_scores))

    def suppress(self, found: Candidates, limit: int, ops: Ops, fast: bool = False) -> Candidates:
        """NMS, as this call asks for it."""
        iou, merge_classes = self.iou_threshold, self.merge_classes
        if self.soft_nms is None:
            return ops.suppress(found, iou, limit, fast=fast, merge_classes=merge_classes)
        if self.scores_are_logits:
            found = found._replace(scores=found.scores.sigmoid())
        found = ops.suppress_softly(found, iou, limit, *self.soft_nms, merge_classes)
        if self.scores_are_logits:
            found = found._replace(scores=found.scores.clamp(min=0).logit())
        return found


class Output(NamedTuple):
    """Padded detections by falling score, in input pixels. An empty slot scores 0 or less.

    `boxes` is [batch, slots, 4] of x1, y1, x2, y2, and `masks` [batch, slots, rows, columns].
    `max_activation` is one value, which is not finite if the network overflowed.
    """

    max_activation: Tensor
    boxes: Tensor
    scores: Tensor
    classes: Tensor
    masks: Tensor | None = None
    mask_scores: Tensor | None = None


class Network(nn.Module):
    """A `replayable` network's forward never waits for the host when its operations are static.

    One that `takes_bytes` has pixels from 0 to 255 as its input. Those are exact in any precision,
    so they need not pass through fp32. One that `has_light_decoder` does so little outside its
    stages that a second thread would not help there.
    """

    replayable = True
    takes_bytes = False
    has_light_decoder = False

    def __init__(self, model: ModelSpec) -> None:
        super().__init__()
        self.classes = model.classes
        self.softmax_width = model.classes + model.unused_classes + 1
        self.has_masks = model.network.mask_layout is not None
        self.soft_nms = model.soft_nms

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Take these tensors without copying them; none is ever written to."""
        self.load_state_dict(weights, assign=True)

    def forward(self, images: Tensor, request: Request, limit: int, ops: Ops) -> Output:
        """At most `limit` detections in each image."""
        if self.soft_nms is not None:
            request = request.with_soft_nms(self.soft_nms)
        return self.decode(self.heads(images, request.sizes), request, limit, ops)

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> Any:
        """The raw outputs, by name, for normalised NHWC `images`. A loss starts from these.

        `sizes` is as in `Request`, for a network that masks its padding.
        """
        raise NotImplementedError

    def decode(self, heads: Any, request: Request, limit: int, ops: Ops) -> Output:
        raise NotImplementedError

    def place_mask(self, grid: Floats, box: Floats, placement: Placement) -> Mask | None:
        """One of the output's masks on the photo, given its box there before clipping.

        None drops the detection.
        """
        raise NotImplementedError


def max_of(*activations: Tensor) -> Tensor:
    """The greatest value, to which NaN and overflow both propagate."""
    return torch.stack([values.max().float() for values in activations]).max()


def window_around(
    low: float, high: float, reach: int, side: int, multiple: int = 1
) -> tuple[int, int]:
    """Along one axis of `side` cells, a span that holds all within `reach` of `low` to `high`.

    It starts and stops at a `multiple`, which `side` is too.
    """
    first = max(0, math.floor(min(low, side)) - reach) // multiple * multiple
    needed = max(1, math.floor(min(high, side)) + 1 + reach - first)
    length = min(side, needed + -needed % math.lcm(_WINDOW_STEP, multiple))
    first = min(first, side - length)
    return first, first + length


def whole_image_mask(
    grid: Floats, cells: Sequence[int], width: int, height: int, threshold: float
) -> Mask:
    """A mask from a grid that spans the photo, with foreground only in `cells`: x1, y1, x2, y2."""
    window, extent, borders = [], [], []
    spans = cells[1::2], cells[::2]
    for count, side, span in zip(grid.shape, (height, width), spans, strict=True):
        first, last = (min(max(cell, 0), count - 1) for cell in span)
        first, stop = first - 1, last + 2
        window.append(slice(max(first, 0), stop))
        # Resizing repeats the outermost cells, where a Mask would fade to zero.
        borders.append((int(first < 0), int(stop > count)))
        extent.append((first * side / count, stop * side / count))
    (top, bottom), (left, right) = extent
    local = grid[tuple(window)].astype(np.float32)
    if any(map(any, borders)):
        local = np.pad(local, borders, mode="edge")
    return Mask.from_grid(
        local, (left, top, right, bottom), width=width, height=height, threshold=threshold
    )
