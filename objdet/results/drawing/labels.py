"""Labels: what each says, and a place for it that hides neither objects nor other labels."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from objdet.results.drawing.colours import class_colour, text_colour
from objdet.results.drawing.fonts import drawable_name, render_text
from objdet.results.drawing.regions import Rectangle, Region, RegionGrid

if TYPE_CHECKING:
    from objdet.results.result import Detection

SMALLEST_TEXT = 11
_HARMLESS = 0.1  # A place that hides no more than this of any object ends the search.


def draw_labels(
    picture: Image.Image,
    detections: Sequence["Detection"],
    outlines: Sequence[Rectangle],
    regions: Sequence[Region] | None,
    text_size: int,
    font: str | None,
) -> None:
    """Draw the labels that `regions` leave room for; without any to spare, draw every label."""
    space = _LabelSpace(picture.size, regions or [])
    claim = space.claim_least_taken if regions is None else space.claim_harmless
    styles = _styles(text_size)
    placed = []
    was_left_out = False
    for detection, outline in zip(detections, outlines, strict=True):
        # In a crowd most labels fit nowhere, which the smallest alone is enough to show.
        if was_left_out and not space.has_room(outline, _label(detection, styles[-1], font).size):
            continue
        was_left_out = True
        for style in styles:
            label = _label(detection, style, font)
            if place := claim(outline, label.size):
                placed.append((label, place))
                was_left_out = False
                break
    for label, place in reversed(placed):
        label.paint(picture, place)


class _Label:
    """Words on one baseline, on the colour of their class."""

    def __init__(self, words: Sequence[str], class_id: int, size: int, font: str | None) -> None:
        self._words = [render_text(word, size, font) for word in words]
        self._class_id = class_id
        self._margin = width = round(size * 0.3)
        self._baseline = descent = 0
        for word in self._words:
            width += word.width + self._margin
            self._baseline, descent = max(self._baseline, word.ascent), max(descent, word.descent)
        self.size = width, self._baseline + descent

    def paint(self, picture: Image.Image, place: Rectangle) -> None:
        colour = class_colour(self._class_id)
        ink = text_colour(colour)
        picture.paste(colour, place)
        x, baseline = place[0] + self._margin, place[1] + self._baseline
        for word in self._words:
            picture.paste(ink, (x, baseline - word.ascent), word.opacity)
            x += word.width + self._margin


class _Style(NamedTuple):
    size: int
    has_score: bool


def _styles(size: int) -> list[_Style]:
    """What a label may be, from the best to the smallest."""
    styles = [
        _Style(max(SMALLEST_TEXT, round(size * scale)), has_score)
        for scale, has_score in ((1, True), (0.7, True), (0.4, False))
    ]
    return list(dict.fromkeys(styles))


def _label(detection: "Detection", style: _Style, font: str | None) -> _Label:
    name = drawable_name(detection.label, detection.class_id, font)
    words = (name, f"{detection.score:.2f}") if style.has_score or not name else (name,)
    return _cached_label(words, detection.class_id, style.size, font)


_cached_label = lru_cache(maxsize=1024)(_Label)


class _LabelSpace:
    """The picture's labels so far, and the objects that they must leave visible."""

    def __init__(self, size: tuple[int, int], regions: Sequence[Region]) -> None:
        self._width, self._height = size
        self._taken_rows = [0] * self._height  # A bit for each pixel under a label.
        self._grid = RegionGrid(regions, size)

    def claim_least_taken(self, outline: Rectangle, size: tuple[int, int]) -> Rectangle:
        """The place that other labels cover least."""
        best = min(self._places(outline, size), key=self._crowding)
        self._take(best)
        return best

    def has_room(self, outline: Rectangle, size: tuple[int, int]) -> bool:
        """Whether `claim_harmless` would find a place."""
        return any(self._costs(place) is not None for place in self._places(outline, size))

    def claim_harmless(self, outline: Rectangle, size: tuple[int, int]) -> Rectangle | None:
        """A free place that hides little, or None if each would hide too much of some object."""
        options = []
        for place in self._places(outline, size):
            if (costs := self._costs(place)) is not None:
                harm = max((hidden / region.area for region, hidden in costs), default=0)
                options.append((harm, place, costs))
                if harm <= _HARMLESS:
                    break
        if not options:
            return None
        _, best, costs = min(options, key=lambda option: option[0])
        for region, hidden in costs:
            region.spare -= hidden
        self._take(best)
        return best

    def _costs(self, place: Rectangle) -> list[tuple[Region, int]] | None:
        left, top, right, bottom = place
        columns = (1 << right) - (1 << left)
        for row in self._rows_to_check(top, bottom):
            if row & columns:
                return None
        return self._grid.costs(place)

    def _take(self, place: Rectangle) -> None:
        left, top, right, bottom = place
        columns = (1 << right) - (1 << left)
        self._taken_rows[top:bottom] = [row | columns for row in self._taken_rows[top:bottom]]

    def _crowding(self, place: Rectangle) -> int:
        left, top, right, bottom = place
        columns = (1 << right) - (1 << left)
        return sum((row & columns).bit_count() for row in self._rows_to_check(top, bottom))

    def _rows_to_check(self, top: int, bottom: int) -> list[int]:
        """Rows too close together for a label to lie between them."""
        return self._taken_rows[top:bottom:SMALLEST_TEXT] + self._taken_rows[bottom - 1 : bottom]

    def _places(self, outline: Rectangle, size: tuple[int, int]) -> Iterator[Rectangle]:
        """Places that touch `outline`, moved inside the picture; the most natural first."""
        (x1, y1, x2, y2), (width, height) = outline, size
        corners = [(x1, y1 - height), (x2 - width, y1 - height), (x1, y2), (x2 - width, y2)]
        if width <= x2 - x1 and height <= y2 - y1:
            corners[2:2] = [(x, y) for y in (y1, y2 - height) for x in (x1, x2 - width)]
        else:
            corners += [(x2, y1), (x1 - width, y1)]
        last_x, last_y = max(0, self._width - width), max(0, self._height - height)
        for x, y in corners:
            left = 0 if x < 0 else last_x if x > last_x else x
            top = 0 if y < 0 else last_y if y > last_y else y
            yield left, top, left + width, top + height
