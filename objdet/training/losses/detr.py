"""DETR's set loss: each object is given the one query that fits it at the least total cost."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from objdet import specs
from objdet.models.detr import Detr, QueryHeads
from objdet.ops.boxes import corners_around
from objdet.training.losses.base import Loss, Optimiser, Target, Terms, in_fp32
from objdet.training.losses.overlaps import generalised_iou

_BOX_WEIGHT, _GIOU_WEIGHT, _BACKGROUND_WEIGHT = 5.0, 2.0, 0.1


class DetrLoss(Loss):
    """Takes the last decoder layer's heads, or several layers' stacked on a first axis.

    Each layer is matched anew, and a term sums over the layers.
    """

    optimiser = Optimiser("adamw", 1e-4, 64, 1e-4, max_gradient_norm=0.1, backbone_share=0.1)
    network: Detr

    def __init__(self, network: Detr, spec: specs.ModelSpec) -> None:
        super().__init__(network)

    def heads(self, images: Tensor, sizes: Tensor, targets: Sequence[Target]) -> QueryHeads:
        layers = self.network.decoder.layers(*self.network.encode(images))
        states = torch.stack(list(layers))
        with in_fp32(states):
            return QueryHeads(*self.network.predictor(states.float()))

    def forward(
        self,
        heads: QueryHeads,
        sizes: Tensor,
        targets: Sequence[Target],
        generator: torch.Generator,
    ) -> Terms:
        logits, boxes = (x.float().reshape(-1, *x.shape[-3:]) for x in (heads.logits, heads.boxes))
        targets = [target.ordinary() for target in targets]
        classes = torch.cat([target.classes for target in targets])
        wanted = torch.cat([*map(relative_boxes, targets, sizes)])
        counts = [len(target.boxes) for target in targets]
        layer, image, query, row = _match(logits, boxes, classes, wanted, counts)

        background = logits.shape[-1] - 1
        labels = classes.new_full(logits.shape[:-1], background)
        labels[layer, image, query] = classes[row]
        weights = torch.where(labels == background, _BACKGROUND_WEIGHT, 1.0)
        entropy = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), reduction="none")
        found, wanted, objects = boxes[layer, image, query], wanted[row], max(len(classes), 1)
        overlaps = generalised_iou(_corners(found), _corners(wanted))
        return {
            "class": entropy.mul(weights.flatten()).sum() / weights[0].sum(),
            "box": _BOX_WEIGHT * (found - wanted).abs().sum() / objects,
            "giou": _GIOU_WEIGHT * (1 - overlaps).sum() / objects,
        }


def relative_boxes(target: Target, size: Tensor) -> Tensor:
    """Centres and sides over the image's size, as queries predict them."""
    low, high = target.boxes[:, :2] / size, target.boxes[:, 2:] / size
    return torch.cat([(low + high) / 2, high - low], dim=1)


def _corners(boxes: Tensor) -> Tensor:
    return corners_around(boxes[..., :2], boxes[..., 2:])


@torch.no_grad()
def _match(
    logits: Tensor, boxes: Tensor, classes: Tensor, wanted: Tensor, counts: Sequence[int]
) -> Tensor:
    """[4, pairs]: the layer, image, query and object of each pair."""
    images = torch.repeat_interleave(torch.tensor(counts)).to(classes.device)
    # Costs are [layers, objects, queries], each object against its own image's queries.
    found, wanted = boxes[:, images], wanted[:, None]
    costs = _BOX_WEIGHT * (found - wanted).abs().sum(-1)
    costs -= _GIOU_WEIGHT * generalised_iou(_corners(found), _corners(wanted))
    costs -= logits.softmax(-1).transpose(2, 3)[:, images, classes]
    # Outputs that are not finite must reach the loss, where the caller looks for them.
    tables = costs.nan_to_num(0, 0, 0).cpu().numpy()
    pairs = []
    for layer, table in enumerate(tables):
        for image, stop in enumerate(np.cumsum(counts)):
            first = stop - counts[image]
            rows, queries = linear_sum_assignment(table[first:stop])
            pairs.append(np.stack(np.broadcast_arrays(layer, image, queries, first + rows)))
    return torch.from_numpy(np.concatenate(pairs, axis=1)).to(classes.device)
