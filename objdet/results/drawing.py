"""Boxes, masks and labels on a picture."""

import colorsys
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from objdet.results.masks import Mask

if TYPE_CHECKING:
    from objdet.results.result import Box, Detection

Colour: TypeAlias = tuple[int, int, int]

_MASK_OPACITY = 105
_SMALLEST_TEXT = 11
_HUE_STEP = math.sqrt(2) - 1  # Irrational, so no two classes share a hue.
# Saturation and brightness, which set apart the classes whose hues are close.
_TONES = ((0.85, 1.0), (0.65, 1.0), (0.95, 0.8), (1.0, 0.95), (0.5, 1.0))
# Pillow's own font has little beyond ASCII. These ship with Linux, macOS or Windows.
_ALPHABET_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "NotoSans-Regular.ttf")
_CJK_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc")
_FIRST_CJK_CHARACTER = "\u2e80"


def class_colour(class_id: int) -> Colour:
    """A class's colour, the same in every picture; neighbouring ids get distant hues."""
    hue = (0.58 + class_id * _HUE_STEP) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, *_TONES[class_id % len(_TONES)])
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_detections(
    picture: Image.Image,
    detections: Sequence["Detection"],
    *,
    labels: Literal["auto"] | bool = "auto",
    line_width: int | None = None,
    font: str | os.PathLike[str] | None = None,
) -> None:
    """Draw on an RGB `picture` in place. The first detections' labels end up on top."""
    size = _text_size(picture.width * picture.height, len(detections))
    masks = [(d.mask, class_colour(d.class_id)) for d in detections if d.mask is not None]
    # The largest first, so that a table does not tint what stands on it.
    for mask, colour in sorted(masks, key=lambda pair: -pair[0].area):
        _draw_mask(picture, mask, colour, rim=round(size / 10))

    pen = ImageDraw.Draw(picture)
    width = round(size / 6) if line_width is None else line_width
    for detection in reversed(detections):
        x1, y1, x2, y2 = map(round, detection.box)
        corners = (x1, y1, max(x1, x2 - 1), max(y1, y2 - 1))
        pen.rectangle(corners, outline=class_colour(detection.class_id), width=width)
    if not labels:
        return

    font_file = None if font is None else os.fspath(font)
    space = _LabelSpace(picture.size, cell=size // 4)
    tags = [_render_label(detection, size, font_file) for detection in detections]
    places = [space.claim(d.box, label.size) for d, label in zip(detections, tags, strict=True)]
    for label, place in zip(reversed(tags), reversed(places), strict=True):
        picture.paste(label, place)


def _text_size(pixel_count: int, label_count: int) -> int:
    """Text grows with the picture, and shrinks where labels would cover a tenth of it."""
    return max(_SMALLEST_TEXT, round(math.sqrt(pixel_count / max(1100, 100 * label_count))))


def _draw_mask(picture: Image.Image, mask: Mask, colour: Colour, rim: int) -> None:
    """A translucent fill with a solid rim, which sets touching objects of one class apart."""
    window, left, top = mask.to_window()
    if not window.size:
        return
    window = np.ascontiguousarray(window)
    padded = np.pad(window, rim)
    inner = window & padded[: -2 * rim, rim:-rim] & padded[2 * rim :, rim:-rim]
    inner &= padded[rim:-rim, : -2 * rim] & padded[rim:-rim, 2 * rim :]
    opacity = window * np.uint8(255) - inner * np.uint8(255 - _MASK_OPACITY)
    picture.paste(colour, (left, top), Image.fromarray(opacity))


def _render_label(detection: "Detection", size: int, font_file: str | None) -> Image.Image:
    name = _render_text(" ".join(detection.label.split()), size, font_file)
    score = _render_text(f"{detection.score:.2f}", size, font_file)
    margin = round(size * 0.3)
    red, green, blue = colour = class_colour(detection.class_id)
    ink = "black" if 0.299 * red + 0.587 * green + 0.114 * blue > 140 else "white"
    label = Image.new("RGB", (name.width + score.width + 3 * margin, name.height), colour)
    label.paste(ink, (margin, 0), name)
    label.paste(ink, (name.width + 2 * margin, 0), score)
    return label


@lru_cache(maxsize=1024)
def _render_text(text: str, size: int, font_file: str | None) -> Image.Image:
    """The text as an opacity. Names and scores recur, and setting type is most of drawing."""
    if font_file:
        font = _font((font_file,), size)
    elif text.isascii():
        font = _font((), size)
    else:
        is_cjk = max(text) >= _FIRST_CJK_CHARACTER
        font = _font(_CJK_FONTS + _ALPHABET_FONTS if is_cjk else _ALPHABET_FONTS, size)
    opacity = Image.new("L", (math.ceil(font.getlength(text)) + 1, round(size * 1.35)))
    ImageDraw.Draw(opacity).text((0, size), text, fill=255, font=font, anchor="ls")
    return opacity


@lru_cache(maxsize=128)
def _font(files: tuple[str, ...], size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for file in files:
        with suppress(OSError):
            return ImageFont.truetype(file, size)
    return ImageFont.load_default(size)


class _LabelSpace:
    """A coarse map of the picture's labels so far, to keep the next one off them."""

    def __init__(self, size: tuple[int, int], cell: int) -> None:
        self._width, self._height = size
        self._cell = cell
        self._taken = np.zeros((self._height // cell + 1, self._width // cell + 1), bool)

    def claim(self, box: "Box", size: tuple[int, int]) -> tuple[int, int]:
        """The least covered place at a corner of `box`, inside the picture; top left if free."""
        width, height = size
        x1, y1, x2, y2 = map(round, box)
        places = [
            (max(0, min(x, self._width - width)), max(0, min(y, self._height - height)))
            for y in (y1 - height, y1, y2 - height, y2)
            for x in (x1, x2 - width)
        ]
        best = min(places, key=lambda place: np.count_nonzero(self._cells(place, size)))
        self._cells(best, size)[:] = True
        return best

    def _cells(self, place: tuple[int, int], size: tuple[int, int]) -> NDArray[np.bool_]:
        (x, y), (width, height), cell = place, size, self._cell
        return self._taken[y // cell : (y + height) // cell, x // cell : (x + width) // cell]
