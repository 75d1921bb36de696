"""Deep samples brought to 8 bits. Their type says little about the range that a sensor used."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLED_PIXELS = 1 << 17
_TAIL = 0.01  # The share of values, at each end, that may be hot or dead pixels.
_STRAYS = 0.0002  # The share of the rest that is let clip.
_STRIP_PIXELS = 1 << 18


def scale_to_uint8(values: NDArray[Any], no_data: float | None = None) -> NDArray[np.uint8]:
    """H x W x C values, scaled by the range in use. One scale serves all channels, to keep hues."""
    black, white = _black_and_white(_sorted_sample(values, no_data))
    scaled = np.empty(values.shape, np.uint8)
    exact_type = np.result_type(values.dtype, np.float32)
    step = max(1, _STRIP_PIXELS // values.shape[1])
    for top in range(0, len(values), step):
        with np.errstate(over="ignore"):  # A float's no-data value is often its type's limit.
            strip = np.subtract(values[top : top + step], black, dtype=exact_type)
            strip *= 255 / (white - black)
        # Unlike clip, fmax also turns NaN to black.
        scaled[top : top + step] = np.rint(np.fmin(np.fmax(strip, 0), 255))
    return scaled


def scale_alpha(alpha: NDArray[Any]) -> NDArray[np.uint8]:
    """Opacity is never stretched: only its bit depth is found."""
    highest = float(alpha.max())
    opaque = 1 if highest <= 1 else _full_scale(highest)
    scaled: NDArray[np.float32] = np.multiply(alpha, 255 / opaque, dtype=np.float32)
    np.rint(scaled.clip(0, 255), out=scaled)
    return scaled.astype(np.uint8)


def _sorted_sample(values: NDArray[Any], no_data: float | None) -> NDArray[Any]:
    # An odd step meets every colour of a sensor's mosaic.
    step = math.isqrt(values.shape[0] * values.shape[1] // _SAMPLED_PIXELS) | 1
    sample = values[::step, ::step].ravel()
    if sample.dtype.kind == "f":
        sample = sample[np.abs(sample) < np.finfo(sample.dtype).max]
    return np.sort(sample if no_data is None else sample[sample != no_data])


def _black_and_white(sample: NDArray[Any]) -> tuple[float, float]:
    if not sample.size:
        return 0, 1
    is_float = sample.dtype.kind == "f"
    if not is_float and 0 <= sample[0] <= sample[-1] <= 65535 and _is_widened(sample):
        return 0, 65535
    low, high = _range_in_use(sample)
    white = 1 if is_float and high <= 1 else _full_scale(high)
    # A photo spans most of its bit depth, and keeps its tones. A thermal frame is a narrow band.
    is_photo = low >= 0 and high - low >= white / (4 if white == 1 else 2)
    return (0, white) if is_photo or low == high else (low, high)


def _is_widened(sample: NDArray[Any]) -> bool:
    """Whether these are 8-bit values saved as 16, the byte written twice."""
    values = sample.astype(np.uint16)
    return not (values % 257).any() and bool(values.any())


def _range_in_use(sample: NDArray[Any]) -> tuple[float, float]:
    """The lowest and highest values, without those that lie far from the bulk."""
    # Borders and gaps are filled with zero or the type's limit, in any amount.
    is_fill = sample == 0
    if sample.dtype.kind != "f":
        is_fill |= (sample == np.iinfo(sample.dtype).min) | (sample == np.iinfo(sample.dtype).max)
    low, high = _trimmed_range(sample if is_fill.all() else sample[~is_fill], _TAIL)
    if low < high:
        reach = high - low
        exact = sample.astype(np.float64)
        sample = sample[(exact >= low - reach) & (exact <= high + reach)]
    low, high = _trimmed_range(sample, _STRAYS)
    return (low, high) if low < high else (float(sample[0]), float(sample[-1]))


def _trimmed_range(sample: NDArray[Any], share: float) -> tuple[float, float]:
    trimmed = math.ceil(share * len(sample)) if len(sample) >= 64 else 0
    return float(sample[trimmed]), float(sample[-1 - trimmed])


def _full_scale(highest: float) -> int:
    """The white of the fewest bits, from 8 up, that hold `highest`."""
    return (1 << max(8, int(max(highest, 0)).bit_length())) - 1
