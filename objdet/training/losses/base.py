"""What goes into a loss, and what comes out."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from objdet.models.base import Network

Terms = dict[str, Tensor]


class Target(NamedTuple):
    """The objects in one image, on the network's device. There may be none.

    `boxes` is [objects, 4] of x1, y1, x2, y2 in input pixels, `classes` counts from 0, and `crowds`
    is boolean. `masks` is a boolean [objects, height, width] of the padded input's size; without
    it, the image trains boxes alone.
    """

    boxes: Tensor
    classes: Tensor
    crowds: Tensor
    masks: Tensor | None = None

    def take(self, chosen: Tensor) -> "Target":
        masks = None if self.masks is None else self.masks[chosen]
        return Target(self.boxes[chosen], self.classes[chosen], self.crowds[chosen], masks)

    def ordinary(self) -> "Target":
        """Without crowds, and without boxes that have no area, which no deltas can reach."""
        kept = ~self.crowds & (self.boxes[:, 2:] - self.boxes[:, :2] > 1e-5).all(1)
        return self if kept.all() else self.take(kept)


class Optimiser(NamedTuple):
    """How a family's published weights were trained. `rate` is for a batch of `batch` images."""

    kind: Literal["sgd", "adamw"]
    rate: float
    batch: int
    weight_decay: float
    max_gradient_norm: float | None = None
    backbone_share: float = 1.0


class Loss(nn.Module):
    """A family's loss. Its parameters and buffers are those that only training needs."""

    optimiser: ClassVar[Optimiser]
    network: Any

    def __init__(self, network: Network) -> None:
        super().__init__()
        # Not as a submodule, so that the network's tensors stay out of this module's state.
        object.__setattr__(self, "network", network)

    def heads(self, images: Tensor, sizes: Tensor, targets: Sequence[Target]) -> Any:
        """The network's `heads`, with any further outputs that this loss can use."""
        return self.network.heads(images, sizes)

    def forward(
        self, heads: Any, sizes: Tensor, targets: Sequence[Target], generator: torch.Generator
    ) -> Terms:
        """Named fp32 scalars, already weighted: the loss is their sum.

        `sizes` is [batch, 2], each image's width and height before padding. Every random draw
        comes from `generator`, which is on the CPU.
        """
        raise NotImplementedError


def in_fp32(like: Tensor) -> torch.autocast:
    """Suspends autocast, under which a matrix product would be computed in 16 bits."""
    return torch.autocast(like.device.type, enabled=False)
