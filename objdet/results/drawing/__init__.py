"""Boxes, masks and labels on a picture, drawn so that the objects stay visible."""

import math
import os
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Literal

from PIL import Image

from objdet.errors import ObjdetError
from objdet.results.drawing.colours import class_colour
from objdet.results.drawing.fonts import checked_font
from objdet.results.drawing.labels import SMALLEST_TEXT, draw_labels
from objdet.results.drawing.shapes import draw_shapes

if TYPE_CHECKING:
    from objdet.results.result import Detection

__all__ = ["class_colour", "draw_detections"]


def draw_detections(
    picture: Image.Image,
    detections: Sequence["Detection"],
    *,
    labels: Literal["auto"] | bool = "auto",
    line_width: int | None = None,
    font: str | os.PathLike[str] | None = None,
) -> None:
    """Draw on an RGB `picture` in place. The first detections get the best places for labels."""
    if labels not in ("auto", True, False):
        raise ObjdetError(f'labels must be "auto", True or False, not {labels!r}')
    if line_width is not None:
        if not isinstance(line_width, Integral) or line_width < 0:
            raise ObjdetError(f"line_width must be a whole number, 0 or more, not {line_width!r}")
        line_width = min(int(line_width), max(picture.size))
    font_file = None if font is None else checked_font(font)

    text_size = _text_size(picture.width * picture.height, len(detections))
    outlines, regions = draw_shapes(picture, detections, text_size, line_width)
    if labels:
        to_spare = regions if labels == "auto" else None
        draw_labels(picture, detections, outlines, to_spare, text_size, font_file)


def _text_size(pixel_count: int, label_count: int) -> int:
    """Text grows with the picture, and shrinks where labels would cover a tenth of it."""
    return max(SMALLEST_TEXT, round(math.sqrt(pixel_count / max(1100, 100 * label_count))))
