"""The colours of classes and of their labels' text."""

import colorsys
import math
from functools import lru_cache
from typing import TypeAlias

Colour: TypeAlias = tuple[int, int, int]

_HUE_STEP = math.sqrt(2) - 1  # Irrational, so no two classes share a hue.
# Saturation and brightness, which set apart the classes whose hues are close.
_TONES = ((0.85, 1.0), (0.65, 1.0), (0.95, 0.8), (1.0, 0.95), (0.5, 1.0))


@lru_cache(maxsize=2048)
def class_colour(class_id: int) -> Colour:
    """A class's colour, the same in every picture; neighbouring ids get distant hues."""
    hue = (0.58 + class_id * _HUE_STEP) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, *_TONES[class_id % len(_TONES)])
    return round(red * 255), round(green * 255), round(blue * 255)


def text_colour(background: Colour) -> Colour:
    """Black or white, whichever reads better."""
    red, green, blue = background
    return (0, 0, 0) if 0.299 * red + 0.587 * green + 0.114 * blue > 140 else (255, 255, 255)
