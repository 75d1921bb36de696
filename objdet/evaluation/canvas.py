"""The little of a plotting library that the plots need, on Pillow, with text in any script."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from objdet.results.drawing.fonts import drawable_name, render_text

Colour: TypeAlias = str | tuple[int, int, int]
Point: TypeAlias = tuple[float, float]

INK, FAINT, GRID = "#222222", "#b8b8b8", "#e8e8e8"
# Pillow's lines have hard edges, so they are drawn this much larger and scaled down.
_OVERSAMPLING = 3
_LONGEST_NAME = 24


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width, height), "white")
        self.pen = ImageDraw.Draw(self.image)

    def text(
        self,
        place: Point,
        text: str,
        size: int = 15,
        colour: Colour = INK,
        *,
        align: float = 0.0,
        upright: bool = False,
    ) -> None:
        """`place` is on the line's middle, a share `align` of the way along it."""
        line = render_text(text, size, None).opacity
        x, y = place
        if upright:
            line = line.transpose(Image.Transpose.ROTATE_90)
            corner = (x - line.width / 2, y - (1 - align) * line.height)
        else:
            corner = (x - align * line.width, y - line.height / 2)
        self.image.paste(colour, (round(corner[0]), round(corner[1])), line)


@dataclass(frozen=True)
class Chart:
    """A square on a canvas, whose axes both run from 0 to 1."""

    canvas: Canvas
    left: int
    top: int
    side: int

    def draw_axes(self, title: str, across: str, up: str) -> None:
        canvas, left, top, side = self.canvas, self.left, self.top, self.side
        for step in range(11):
            x, y = left + side * step / 10, top + side * (1 - step / 10)
            canvas.pen.line((x, top, x, top + side), GRID)
            canvas.pen.line((left, y, left + side, y), GRID)
            canvas.text((x, top + side + 16), f"{step / 10:g}", 13, align=0.5)
            canvas.text((left - 8, y), f"{step / 10:g}", 13, align=1)
        canvas.text((left, top - 28), title, 17)
        canvas.text((left + side / 2, top + side + 42), across, align=0.5)
        canvas.text((left - 48, top + side / 2), up, align=0.5, upright=True)

    def draw_line(self, xs: ArrayLike, ys: ArrayLike, colour: Colour, width: int = 2) -> None:
        points = np.stack([np.asarray(xs), 1 - np.asarray(ys)], axis=1) * self.side + width
        if len(points) < 2:
            return
        layer = Image.new("L", ((self.side + 2 * width) * _OVERSAMPLING,) * 2)
        path = (points * _OVERSAMPLING).ravel().tolist()
        ImageDraw.Draw(layer).line(path, 255, width * _OVERSAMPLING, "curve")
        corner = (self.left - width, self.top - width)
        self.canvas.image.paste(colour, corner, layer.reduce(_OVERSAMPLING))

    def draw_legend(self, entries: Sequence[tuple[str, Colour]]) -> None:
        x = self.left + self.side + 16
        for row, (text, colour) in enumerate(entries):
            y = self.top + 10 + 24 * row
            self.canvas.pen.line((x, y, x + 18, y), colour, 4)
            self.canvas.text((x + 26, y), text, 14)


def short_names(names: Sequence[str]) -> list[str]:
    """Class names that fit a plot. They keep both ends, as similar names differ at either."""
    half = _LONGEST_NAME // 2 - 1
    drawable = (drawable_name(name, class_id, None) for class_id, name in enumerate(names))
    return [n if len(n) <= _LONGEST_NAME else f"{n[:half]}..{n[-half:]}" for n in drawable]


def text_width(text: str, size: int) -> int:
    return render_text(text, size, None).width
