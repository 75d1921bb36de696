"""The pooling after a ResNet's stem."""

import torch
from torch import Tensor
from torch.nn import functional as F


def pool_after_relu(x: Tensor) -> Tensor:
    """The maximum over 3 x 3 cells, with a stride of 2, of an NCHW map that is nowhere negative."""
    if x.dtype != torch.bfloat16 or not x.is_cpu or x.requires_grad:
        return F.max_pool2d(x, 3, stride=2, padding=1)
    # Three times as fast: such numbers' bits sort as they do, and PyTorch's pooling also finds
    # where each maximum lies.
    return _halved(_halved(x.view(torch.int16)).mT).mT.view(x.dtype)


def _halved(x: Tensor) -> Tensor:
    """Each even row's maximum with its two neighbours."""
    pooled, odd = x[:, :, ::2].clone(), x[:, :, 1::2]
    pooled[:, :, : odd.shape[2]].clamp_(min=odd)
    pooled[:, :, 1:].clamp_(min=odd[:, :, : pooled.shape[2] - 1])
    return pooled
