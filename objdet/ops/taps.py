"""The bilinear filters as tables: which source pixels make each output pixel, and their weights.

Each filter is separable, so one table serves the rows and another the columns.
"""

import math

import numpy as np
from numpy.typing import NDArray

# OpenCV's weights on bytes have 11 bits after the point, and Pillow's 22.
OPENCV_BITS = 11
PILLOW_BITS = 22

Taps = tuple[NDArray[np.int64], NDArray[np.float32]]


def two_taps(old: int, new: int, *, hold_edges: bool, fixed_point: bool) -> Taps:
    """[2, new] pixels and weights, without antialiasing, as OpenCV computes them.

    With `hold_edges`, a position beyond the outermost pixel's centre moves onto it.
    """
    position = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
    if hold_edges:
        position = position.clip(0, old - 1)
    low = np.floor(position)
    pixels = np.stack([low, low + 1]).clip(0, old - 1).astype(np.int64)
    weights = np.stack([1 - (position - low), position - low])
    return pixels, np.rint(weights * (1 << OPENCV_BITS)) if fixed_point else weights


def antialiased_taps(old: int, new: int, *, short_weights: bool) -> Taps:
    """[taps, new] pixels and weights in Pillow's fixed point, under a triangle one step wide.

    With `short_weights` they are rounded as torch does, to the most bits that fit an int16.
    """
    step = old / new
    radius = max(step, 1.0)
    centres = (np.arange(new) + 0.5) * step
    first = (centres - radius + 0.5).astype(np.int64).clip(min=0)
    pixels = first + np.arange(math.ceil(2 * radius))[:, None]
    weights = (1 - np.abs(pixels - centres + 0.5) / radius).clip(min=0) * (pixels < old)
    weights /= weights.sum(0)
    bits = PILLOW_BITS
    while short_weights and int(weights.max() * (1 << bits) + 0.5) >= 1 << 15:
        bits -= 1
    weights = np.floor(weights * (1 << bits) + 0.5) * (1 << (PILLOW_BITS - bits))
    return pixels.clip(max=old - 1), weights.astype(np.float32)
