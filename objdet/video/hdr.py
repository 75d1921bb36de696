"""HDR video, as phones record it, brought to the ordinary range that models are trained on."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from objdet.images import Pixels

PQ, HLG = 16, 18  # The transfer characteristics' numbers in ITU-T H.273.

_PAPER_WHITE = 203  # In cd/m², by ITU-R BT.2408.
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_KNEE = 0.7  # Light above this share of paper white is compressed, not clipped.
_TABLE_SIDE = 52  # A node for every fifth 8-bit value.


def tone_map(pixels: Pixels, transfer: int) -> Pixels:
    """BT.2020 `pixels` with the `PQ` or `HLG` curve, as sRGB."""
    return np.asarray(Image.fromarray(pixels).filter(_table(transfer)))


@cache
def _table(transfer: int) -> ImageFilter.Color3DLUT:
    steps = np.linspace(0, 1, _TABLE_SIDE)
    blue, green, red = np.meshgrid(steps, steps, steps, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1)
    light = _pq_light(signal) if transfer == PQ else _hlg_light(signal)
    light = (light / _PAPER_WHITE @ _BT2020_TO_BT709.T).clip(0)
    excess = (light - _KNEE).clip(0) / (1 - _KNEE)
    light = np.minimum(light, _KNEE) + (1 - _KNEE) * excess / (1 + excess)
    srgb = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, srgb.astype(np.float32))


def _pq_light(signal: NDArray[Any]) -> Any:
    """In cd/m², by ITU-R BT.2100."""
    root = signal ** (1 / 78.84375)
    return 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)


def _hlg_light(signal: NDArray[Any]) -> Any:
    """In cd/m² on the reference display of 1,000, by ITU-R BT.2100."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 * scene * (scene @ _BT2020_LUMA)[..., None] ** 0.2
