"""The deltas that `objdet.ops.boxes.decode` turns into given boxes."""

import torch
from torch import Tensor

from objdet.specs import BoxCoder


def encode(boxes: Tensor, references: Tensor, coder: BoxCoder) -> Tensor:
    """From [n, 4] `references` to [n, 4] `boxes`, both of x1, y1, x2, y2."""
    assert coder.centre == "reference" and not coder.distance_bins
    size, reference_size = (x[:, 2:] - x[:, :2] for x in (boxes, references))
    offset = (boxes[:, :2] + 0.5 * size) - (references[:, :2] + 0.5 * reference_size)
    deltas = torch.cat([offset / reference_size, (size / reference_size).log()], dim=1)
    return (deltas - deltas.new_tensor(coder.shift)) / deltas.new_tensor(coder.scale)
