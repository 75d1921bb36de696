"""Masks and the outlines of boxes.

Their opaque pixels, the ink, are planned on a bitmap first. Ink is then erased wherever it hides
too much of an object, and the rest is painted. Erasing harms no other object, so one pass does.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw

from objdet.results.drawing.colours import Colour, class_colour
from objdet.results.drawing.regions import Bitmap, MaskRegion, Rectangle, Region, part

if TYPE_CHECKING:
    from objdet.results.result import Detection

_MASK_OPACITY = 105
_MOST_RIM = 0.25  # A mask that would be more rim than this gets none.
_SMALL_SIDE = 24  # Below this, the pixels that a box only partly covers are much of it.
_DOT_SPACINGS = (2, 4, 8)  # Each divides the next, so that neighbours keep the same dots.


class _Outline(NamedTuple):
    """A frame that reaches `width` pixels inwards from `outer`."""

    outer: Rectangle
    width: int
    box: Rectangle
    colour: Colour
    touched: Rectangle  # A small box with the pixels that it partly covers, or else `box`.


class _Tint(NamedTuple):
    """The part of a mask that no smaller one overlaps. Tints on top of each other turn opaque."""

    pixels: MaskRegion
    colour: Colour


def draw_shapes(
    picture: Image.Image, detections: Sequence["Detection"], text_size: int, line_width: int | None
) -> tuple[list[Rectangle], list[Region]]:
    """Draw all but the labels. Gives each outline's outer edge, and the regions to keep visible."""
    ink = np.zeros((picture.height, picture.width), bool)
    masks, tints = _plan_masks(ink, detections, rim=round(text_size / 10))
    size, usual_width = picture.size, round(text_size / 6)
    outlines = [_outline(d, size, usual_width, line_width) for d in detections]
    regions = [Region(outline.box) for outline in outlines] + masks
    regions += [Region(outline.touched) for outline in outlines if outline.touched != outline.box]

    if line_width is None:
        _plan_outlines(ink, outlines)
        thinned = _thin(ink, regions, outlines)
    else:  # Only the rims give way to the objects; the caller's lines are drawn whole.
        _thin(ink, regions, [])
        _plan_outlines(ink, outlines)
        thinned = []
        for region in regions:
            region.measure(ink)

    _paint_tints(picture, tints, ink)
    _paint_outlines(picture, outlines, ink, thinned)
    return [outline.outer for outline in outlines], regions


def _outline(
    detection: "Detection", size: tuple[int, int], usual_width: int, width: int | None
) -> _Outline:
    """A large box holds its outline. A small one's is thinner, and lies around it."""
    x1, y1, x2, y2 = detection.box
    box = touched = _clipped((round(x1), round(y1), round(x2), round(y2)), size)
    short_side = min(box[2] - box[0], box[3] - box[1])
    if short_side < _SMALL_SIDE:
        touched = _clipped((math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)), size)
    if width is None:
        width = min(usual_width, max(1, usual_width // 4, short_side // 8))
    inside = (short_side + 8) // 20
    outside = max(0, width - inside)
    left, top, right, bottom = box if inside else touched
    outer = (left - outside, top - outside, right + outside, bottom + outside)
    return _Outline(outer, width, box, class_colour(detection.class_id), touched)


def _clipped(rectangle: Rectangle, size: tuple[int, int]) -> Rectangle:
    (left, top, right, bottom), (width, height) = rectangle, size
    if 0 <= left <= right <= width and 0 <= top <= bottom <= height:
        return rectangle
    left, top = min(max(0, left), width), min(max(0, top), height)
    return left, top, min(max(left, right), width), min(max(top, bottom), height)


def _plan_outlines(ink: Bitmap, outlines: Sequence[_Outline]) -> None:
    for (x1, y1, x2, y2), width, _, _, _ in outlines:
        left, top = max(x1, 0), max(y1, 0)
        ink[top : y1 + width, left:x2] = True
        ink[y2 - width : y2, left:x2] = True
        ink[top:y2, left : x1 + width] = True
        ink[top:y2, x2 - width : x2] = True


def _plan_masks(
    ink: Bitmap, detections: Sequence["Detection"], rim: int
) -> tuple[list[MaskRegion], list[_Tint]]:
    """Inks each mask's rim, which sets touching objects of one class apart."""
    by_area = sorted(
        ((d.mask, class_colour(d.class_id)) for d in detections if d.mask is not None),
        key=lambda pair: pair[0].area,
    )
    masks, tints = [], []
    tinted = np.zeros(ink.shape, bool)
    for mask, colour in by_area:
        window, left, top = mask.to_window()
        if not window.size:
            continue
        window = np.ascontiguousarray(window)
        masks.append(region := MaskRegion(window, left, top))
        taken = part(tinted, region.bounds)
        own = window > taken
        if own.any():
            tints.append(_Tint(_cropped(own, left, top) if taken.any() else region, colour))
            taken |= own
            edge = _edge(window, rim)
            if np.count_nonzero(edge) <= _MOST_RIM * region.area:
                part(ink, region.bounds)[:] |= edge & own
    return masks, tints


def _cropped(window: Bitmap, left: int, top: int) -> MaskRegion:
    """In a crowd little of a mask is its own, and blending costs by the bounds."""
    rows, columns = np.flatnonzero(window.any(axis=1)), np.flatnonzero(window.any(axis=0))
    x1, y1, x2, y2 = int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
    return MaskRegion(window[y1:y2, x1:x2], left + x1, top + y1)


def _edge(window: Bitmap, width: int) -> Bitmap:
    middle, before, after = slice(width, -width), slice(-2 * width), slice(2 * width, None)
    inner = window[before, middle] & window[after, middle]
    inner &= window[middle, before]
    inner &= window[middle, after]
    edge = window.copy()
    edge[middle, middle] &= ~inner
    return edge


def _thin(ink: Bitmap, regions: Sequence[Region], outlines: Sequence[_Outline]) -> list[Rectangle]:
    """Erase ink until every region is visible enough, and say where."""
    crowded = [region for region in regions if region.measure(ink) < 0]
    if not crowded:
        return []
    patterns = list(_ever_sparser(ink.shape, outlines))
    thinned = []
    # The smallest first: what they shed may be enough for the larger ones around them.
    for region in sorted(crowded, key=lambda region: region.area):
        for kept in patterns:
            if region.measure(ink) >= 0:
                break
            region.erase(ink, kept)
        thinned.append(region.bounds)
    return thinned


def _ever_sparser(shape: tuple[int, ...], outlines: Sequence[_Outline]) -> Iterator[Bitmap]:
    """Where ink may stay: on a hairline within each outline, then on dots, then nowhere."""
    hairlines = np.zeros(shape, bool)
    _plan_outlines(hairlines, [_hairline(outline) for outline in outlines])
    yield hairlines
    diagonals = np.arange(sum(shape))
    for spacing in _DOT_SPACINGS:
        yield sliding_window_view(diagonals % spacing == 0, shape[1])
    yield np.broadcast_to(False, shape)


def _hairline(outline: _Outline) -> _Outline:
    """The outline's ring of pixels that lies closest to the edge of its box."""
    (x1, y1, x2, y2), width, box, colour, touched = outline
    inset = min(box[0] - x1, width - 1)
    return _Outline((x1 + inset, y1 + inset, x2 - inset, y2 - inset), 1, box, colour, touched)


def _paint_tints(picture: Image.Image, tints: Sequence[_Tint], ink: Bitmap) -> None:
    for pixels, colour in tints:
        levels = part(ink, pixels.bounds).view(np.uint8) * np.uint8(255 - _MASK_OPACITY)
        levels += np.uint8(_MASK_OPACITY)
        levels *= pixels.window().view(np.uint8)
        opacity = Image.fromarray(levels)
        # Pillow blends in an image almost twice as fast as a colour.
        picture.paste(Image.new("RGB", opacity.size, colour), pixels.bounds, opacity)


def _paint_outlines(
    picture: Image.Image, outlines: Sequence[_Outline], ink: Bitmap, thinned: Sequence[Rectangle]
) -> None:
    """Paint them whole, and then put the picture back where their ink was erased."""
    thinned_area = sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in thinned)
    if thinned_area > ink.size / 4:
        thinned = [(0, 0, *picture.size)]
    patches = [picture.crop(bounds) for bounds in thinned]
    pen = ImageDraw.Draw(picture)
    for (x1, y1, x2, y2), width, _, colour, _ in reversed(outlines):
        if width:
            pen.rectangle((x1, y1, x2 - 1, y2 - 1), outline=colour, width=width)
    for bounds, patch in zip(thinned, patches, strict=True):
        picture.paste(patch, bounds, Image.fromarray(~part(ink, bounds)))
