"""What goes into a network's forward, and what comes out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from objdet.ops import Ops
from objdet.ops.anchors import Grid
from objdet.ops.candidates import Picks
from objdet.results.masks import Mask
from objdet.specs import ModelSpec

Floats = NDArray[np.float32]


class Request(NamedTuple):
    """One call's settings. They are device tensors, since a CUDA graph freezes Python numbers.

    `sizes` is [batch, 2]: each image's width and height before padding. `allowed` has a flag for
    every class.
    """

    sizes: Tensor
    min_score: Tensor
    floor: Tensor
    iou_threshold: Tensor
    allowed: Tensor


class Output(NamedTuple):
    """Padded detections by falling score, in input pixels. An empty slot scores 0 or less.

    `peak` is not finite if an activation was not. `masks` is [batch, slots, rows, columns].
    """

    peak: Tensor
    boxes: Tensor
    scores: Tensor
    classes: Tensor
    masks: Tensor | None = None
    mask_scores: Tensor | None = None


class Network(nn.Module):
    """A `replayable` network's forward never waits for the host when its operations are static."""

    has_masks = False
    replayable = True

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.classes = spec.classes
        self.softmax_width = spec.classes + spec.unused_classes + 1

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Take these tensors without copying them; none is ever written to."""
        self.load_state_dict(weights, assign=True)

    def forward(self, images: Tensor, request: Request, limit: int, ops: Ops) -> Output:
        """At most `limit` detections in each of the normalised NHWC `images`."""
        raise NotImplementedError

    def place_mask(self, grid: Floats, box: Floats, width: int, height: int) -> Mask:
        """One of the output's masks on the photo, given its box there before clipping."""
        raise NotImplementedError


def peak_of(*activations: Tensor) -> Tensor:
    """The greatest value, to which NaN and overflow both propagate."""
    return torch.stack([values.max().float() for values in activations]).max()


def select_per_level(
    tables: Sequence[Tensor], grid: Grid, floor: Tensor, k: int, allowed: Tensor | None, ops: Ops
) -> Picks:
    picks = [ops.select(table, floor, k, allowed) for table in tables]
    return Picks.join(picks, grid.first_anchors)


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
