"""A sheet of the worst mistakes, each cut from its image. Many turn out to be the labels'."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from objdet.datasets import Sample
from objdet.errors import ImageError
from objdet.evaluation.canvas import GRID, Canvas, short_names, text_width
from objdet.evaluation.outcomes import Outcomes
from objdet.evaluation.thresholds import find_mistakes
from objdet.images import read_image

_COLUMNS = 6
_EACH_KIND = 2 * _COLUMNS
_TILE, _GAP, _CAPTION, _HEADING = 240, 14, 50, 44
_DETECTED, _LABELLED = "#ff5a1f", "#00d0ff"
# A tile shows this many times a box's longer side, and at least enough pixels to make sense of.
_CONTEXT, _LEAST_VIEW = 1.7, 64


class _Tile(NamedTuple):
    """`box` is what the tile is about. `labelled` are the annotated boxes that explain it."""

    image: int
    caption: str
    box: NDArray[np.floating]
    is_detection: bool
    labelled: Iterable[NDArray[np.float64]]


def draw_mistakes(outcomes: Outcomes, min_scores: NDArray[np.float32], at: str) -> Image.Image:
    sections = _worst(outcomes, min_scores)
    step_x, step_y = _TILE + _GAP, _TILE + _CAPTION
    heights = [_HEADING + -(-len(tiles) // _COLUMNS) * step_y for tiles in sections.values()]
    canvas = Canvas(_GAP + _COLUMNS * step_x, 50 + sum(heights))
    title = f"The worst mistakes at {at}. Orange boxes are detections, and blue ones labels."
    canvas.text((_GAP, 26), title, 19)
    top = 50
    for (heading, tiles), height in zip(sections.items(), heights, strict=True):
        canvas.text((_GAP, top + _HEADING / 2), heading, 17)
        for place, tile in enumerate(tiles):
            x, y = _GAP + place % _COLUMNS * step_x, top + _HEADING + place // _COLUMNS * step_y
            sample = outcomes.samples[tile.image]
            canvas.image.paste(_cut_out(sample, tile), (x, y))
            canvas.text((x, y + _TILE + 13), _fitted(tile.caption, 14), 14)
            canvas.text((x, y + _TILE + 31), _fitted(_printable(sample), 12), 12, "#666666")
        top += height
    return canvas.image


def _worst(outcomes: Outcomes, min_scores: NDArray[np.float32]) -> dict[str, list[_Tile]]:
    found, objects, scores = outcomes.detections, outcomes.objects, outcomes.by_box.scores
    names = short_names(outcomes.classes.names)
    mistakes = find_mistakes(outcomes, min_scores)

    def detection(row: int, truth: int | None = None) -> _Tile:
        image, class_id = found.images[row], found.class_ids[row]
        caption = f"{names[class_id]} {scores[row]:.2f}"
        if truth is None:
            is_rival = (objects.images == image) & (objects.class_ids == class_id)
            labelled = objects.boxes[is_rival & (objects.wanted != 0)]
        else:
            labelled = objects.boxes[[truth]]
            caption += f", labelled {names[objects.class_ids[truth]]}"
        return _Tile(image, caption, found.boxes[row], True, labelled)

    def missed(row: int) -> _Tile:
        caption = names[objects.class_ids[row]]
        if objects.found_at[row] > -np.inf:
            caption += f", found at {objects.found_at[row]:.2f}"
        return _Tile(objects.images[row], caption, objects.boxes[row], False, ())

    false, mislabelled, unfound = mistakes.false, mistakes.mislabelled, mistakes.missed
    areas = (objects.boxes[unfound, 2:] - objects.boxes[unfound, :2]).prod(axis=1)
    return {
        f"False detections: {len(false):,}, the surest first": [
            detection(false[place]) for place in _top(scores[false], found.images[false])
        ],
        f"Wrong classes: {len(mislabelled):,}, the surest first": [
            detection(mislabelled[place], mistakes.mistaken[place])
            for place in _top(scores[mislabelled], found.images[mislabelled])
        ],
        f"Missed objects: {len(unfound):,}, the largest first": [
            missed(unfound[place]) for place in _top(areas, objects.images[unfound])
        ],
    }


def _top(weights: NDArray[np.floating], images: NDArray[np.int32]) -> Sequence[int]:
    """The places of the heaviest. An image gets a second tile only if there is room."""
    order = np.argsort(-weights, kind="stable")
    is_repeat = np.ones(len(order), bool)
    is_repeat[np.unique(images[order], return_index=True)[1]] = False
    chosen: list[int] = order[np.sort(np.argsort(is_repeat, kind="stable")[:_EACH_KIND])].tolist()
    return chosen


def _cut_out(sample: Sample, tile: _Tile) -> Image.Image:
    size = np.array([sample.width, sample.height])
    try:
        picture = Image.fromarray(read_image(sample.path))
    except ImageError:  # Saved results can be scored without their images.
        picture = None
    if picture is None or picture.size != (sample.width, sample.height):
        blank = Canvas(_TILE, _TILE)
        blank.pen.rectangle((0, 0, _TILE, _TILE), GRID)
        problem = "has another size" if picture else "cannot be read"
        blank.text((_TILE / 2, _TILE / 2), f"the image {problem}", align=0.5)
        return blank.image

    side = min(max(_CONTEXT * (tile.box[2:] - tile.box[:2]).max(), _LEAST_VIEW), size.max())
    extent = np.minimum(side, size)
    corner = np.clip((tile.box[:2] + tile.box[2:] - extent) / 2, 0, size - extent)
    scale = _TILE / side
    width, height = np.maximum(np.rint(extent * scale), 1).astype(int).tolist()
    (left, top), (right, bottom) = corner, np.minimum(corner + extent, size)
    view = picture.resize((width, height), Image.Resampling.BICUBIC, (left, top, right, bottom))

    pen = ImageDraw.Draw(view)
    subject = (tile.box, _DETECTED if tile.is_detection else _LABELLED)
    for box, colour in [*((box, _LABELLED) for box in tile.labelled), subject]:
        points = np.sort((box.reshape(2, 2) - corner) * scale, axis=0)
        # Where a label and a detection coincide, the label shows as a rim around it.
        reach = 1 if colour == _DETECTED or not tile.is_detection else 3
        pen.rectangle([*points[0] - reach, *points[1] + reach], None, colour, 2)
    framed = Image.new("RGB", (_TILE, _TILE), GRID)
    framed.paste(view, ((_TILE - width) // 2, (_TILE - height) // 2))
    return framed


def _printable(sample: Sample) -> str:
    return "".join(char if char.isprintable() else "?" for char in sample.path.name)


def _fitted(text: str, size: int) -> str:
    kept = len(text)
    while text_width(shown := text[:kept] + ".." * (kept < len(text)), size) > _TILE:
        kept -= 1
    return shown
