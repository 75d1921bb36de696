"""What follows a convolution, in one pass: PyTorch takes one each for bias, sum and activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from objdet.ops.activations import LEAKY_SLOPE, Activation

BLOCK = 2048


def epilogue(x: Tensor, bias: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    """activation(x + bias + residual) of NCHW maps. NaN stays NaN, and `x` may be overwritten.

    Channels of `x` beyond those of `bias` are padding, and are left out.
    """
    x = out = x.contiguous(memory_format=torch.channels_last)
    batch, padded, height, width = x.shape
    if padded != len(bias):
        out = x.new_empty(batch, height, width, len(bias)).permute(0, 3, 1, 2)
    if residual is not None:
        residual = residual.contiguous(memory_format=torch.channels_last)
    _epilogue[(triton.cdiv(out.numel(), BLOCK),)](
        x, bias, residual, out, out.numel(),
        CHANNELS=len(bias), PADDED=padded, ACTIVATION=activation, SLOPE=LEAKY_SLOPE, BLOCK=BLOCK,
    )  # fmt: skip
    return out


@triton.jit
def _epilogue(
    x, bias, residual, out, count,
    CHANNELS: tl.constexpr, PADDED: tl.constexpr, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    channels = places % CHANNELS
    sources = places if PADDED == CHANNELS else places // CHANNELS * PADDED + channels
    values = tl.load(x + sources, inside).to(tl.float32) + tl.load(bias + channels).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + places, inside).to(tl.float32)
    if ACTIVATION == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif ACTIVATION == "leaky_relu":
        values = tl.where(values < 0, values * SLOPE, values)
    elif ACTIVATION == "leaky_relu_0.01":
        values = tl.where(values < 0, values * 0.01, values)
    elif ACTIVATION == "relu6":
        values = tl.where(values < 0, 0.0, tl.where(values > 6, 6.0, values))
    elif ACTIVATION == "hardswish":
        values *= tl.minimum(tl.maximum(values / 6 + 0.5, 0.0), 1.0)
    elif ACTIVATION == "mish":
        # tanh(softplus(x)), in a form that cannot overflow to NaN.
        shifted = 1 + tl.exp(values)
        values *= 1 - 2 / (shifted * shifted + 1)
    elif ACTIVATION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif ACTIVATION == "silu":
        values *= tl.sigmoid(values)
    else:
        tl.static_assert(ACTIVATION == "none")
    tl.store(out + places, values, inside)
