"""Which object each anchor or region learns, and which of them are drawn for a step.

An assignment has one entry for each: an object's index, `BACKGROUND` or `IGNORED`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from objdet.ops.boxes import pairwise_iou
from objdet.training.losses.base import Target

BACKGROUND, IGNORED = -1, -2


class Matcher(NamedTuple):
    """Each reference box takes the object that it overlaps most, the first in a tie.

    It is positive from an IoU of `high`, background below `low`, and ignored in between. `rescue`
    then finds anchors for objects that overlap none by so much: from the [objects, anchors] IoUs,
    it gives an assignment whose positives override the others.
    """

    low: float
    high: float
    rescue: Callable[[Tensor], Tensor] | None = None

    def __call__(self, objects: Tensor, references: Tensor) -> Tensor:
        if not len(objects):
            return torch.full((len(references),), BACKGROUND, device=references.device)
        ious = pairwise_iou(objects, references)
        best, assigned = ious.max(0)
        assigned.masked_fill_(best < self.high, IGNORED).masked_fill_(best < self.low, BACKGROUND)
        if self.rescue is None:
            return assigned
        rescued = self.rescue(ious)
        return rescued.where(rescued >= 0, assigned)


def all_best_anchors(ious: Tensor) -> Tensor:
    """Detectron2's: all that tie for an object's highest IoU, each for its own best object."""
    highest = ious.amax(1, keepdim=True)
    # An object that touches no anchor would otherwise tie with them all.
    anchors = (ious == highest.where(highest > 0, torch.nan)).nonzero()[:, 1]
    rescued = torch.full_like(ious[0], BACKGROUND, dtype=torch.int64)
    rescued[anchors] = ious[:, anchors].argmax(0)
    return rescued


def one_best_anchor(ious: Tensor) -> Tensor:
    """SSD's: each object claims its best anchor."""
    objects = torch.arange(len(ious), device=ious.device)
    return last_claims(objects, ious.argmax(1), ious.shape[1])


def distinct_anchors(ious: Tensor) -> Tensor:
    """YOLACT's: pairs form by falling IoU, so the loser of an anchor gets its next best."""
    rescued = torch.full_like(ious[0], BACKGROUND, dtype=torch.int64)
    free = ious.clone()
    best, anchors = free.max(1)
    for _ in range(min(ious.shape)):
        winner = int(best.argmax())
        anchor = int(anchors[winner])
        rescued[anchor] = winner
        free[:, anchor] = best[winner] = -1
        losers = ((anchors == anchor) & (best >= 0)).nonzero()[:, 0]
        best[losers], anchors[losers] = free[losers].max(1)
    return rescued


def last_claims(objects: Tensor, anchors: Tensor, count: int) -> Tensor:
    """An assignment of `count` anchors from pairs. Of rivals for one, the later object wins."""
    return objects.new_full((count,), BACKGROUND).scatter_reduce_(0, anchors, objects, "amax")


class Sampler(NamedTuple):
    """Draws up to `size` entries of an assignment, at most `positive_share` of them positive."""

    size: int
    positive_share: float

    def __call__(self, assigned: Tensor, generator: torch.Generator) -> Tensor:
        """The indices drawn, in order."""
        positives = draw(assigned >= 0, int(self.size * self.positive_share), generator)
        negatives = draw(assigned == BACKGROUND, self.size - len(positives), generator)
        return torch.cat([positives, negatives]).sort().values


def draw(eligible: Tensor, limit: int, generator: torch.Generator) -> Tensor:
    """The indices of up to `limit` true entries, chosen at random."""
    indices = eligible.nonzero()[:, 0]
    if len(indices) <= limit:
        return indices
    return indices[torch.randperm(len(indices), generator=generator)[:limit].to(indices.device)]


class Positives(NamedTuple):
    """A batch's positive anchors or regions, in order, each with what it is to predict.

    `indices` and `objects` count within each one's image.
    """

    images: Tensor
    indices: Tensor
    objects: Tensor
    boxes: Tensor
    classes: Tensor

    @staticmethod
    def of(assigned: Tensor, targets: Sequence[Target]) -> "Positives":
        """From [batch, anchors] assignments."""
        images, indices = (assigned >= 0).nonzero(as_tuple=True)
        objects = assigned[images, indices]
        counts = images.new_tensor([len(target.boxes) for target in targets])
        rows = (counts.cumsum(0) - counts)[images] + objects
        boxes = torch.cat([target.boxes for target in targets])
        classes = torch.cat([target.classes for target in targets])
        return Positives(images, indices, objects, boxes[rows], classes[rows])

    @property
    def divisor(self) -> int:
        return max(len(self.images), 1)

    def take(self, chosen: Tensor) -> "Positives":
        return Positives(*(field[chosen] for field in self))

    def labels(self, like: Tensor, background: int) -> Tensor:
        """The class of every anchor, in the shape of the assignments."""
        return torch.full_like(like, background).index_put_(self[:2], self.classes)
