"""What follows a convolution, in one pass: PyTorch takes one each for bias, sum and activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def epilogue(x: Tensor, bias: Tensor, residual: Tensor | None, negative_slope: float) -> Tensor:
    """leaky_relu(x + bias + residual) of NCHW maps, overwriting `x`. NaN stays NaN."""
    x = x.contiguous(memory_format=torch.channels_last)
    if residual is not None:
        residual = residual.contiguous(memory_format=torch.channels_last)
    _epilogue[(triton.cdiv(x.numel(), _BLOCK),)](
        x, bias, residual, x.numel(), CHANNELS=len(bias), SLOPE=negative_slope, BLOCK=_BLOCK
    )
    return x


@triton.jit
def _epilogue(
    x, bias, residual, count, CHANNELS: tl.constexpr, SLOPE: tl.constexpr, BLOCK: tl.constexpr
):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    values = tl.load(x + places, inside).to(tl.float32)
    values += tl.load(bias + places % CHANNELS).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + places, inside).to(tl.float32)
    tl.store(x + places, tl.where(values < 0, values * SLOPE, values), inside)
