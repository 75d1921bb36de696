"""Predict on overlapping tiles of a huge image, and on all of it, and merge what is found."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from objdet.images import Pixels
from objdet.results import Result
from objdet.tiling.merge import View, merge_views

# The least share of a tile that its neighbour sees too. An object up to that size is whole in some
# tile, at the cost of about half as many tiles again.
_OVERLAP = 0.2


def plan_views(width: int, height: int, tile: int) -> Sequence[View]:
    """The whole image, then its tiles if one does not cover it. All tiles have one shape."""
    whole = View(0, 0, width, height)
    if max(width, height) <= tile:
        return [whole]
    return [whole] + [
        View(x, y, min(x + tile, width), min(y + tile, height))
        for y in _starts(height, tile)
        for x in _starts(width, tile)
    ]


def predict_tiled(
    pixels: Pixels,
    tile: int,
    predict_many: Callable[[Iterable[Pixels]], Iterator[Result]],
    *,
    source: str | None,
) -> Result:
    """One result for `pixels`, from `predict_many` on its views. Nothing caps the total.

    Without a `source`, the result keeps `pixels` for drawing.
    """
    views = plan_views(pixels.shape[1], pixels.shape[0], tile)
    crops = (pixels[view.y1 : view.y2, view.x1 : view.x2] for view in views)
    results = [result.without_image() for result in predict_many(crops)]
    return merge_views(views, results, source=source, pixels=None if source else pixels)


def _starts(length: int, tile: int) -> list[int]:
    spare = max(length - tile, 0)
    steps = math.ceil(spare / (tile * (1 - _OVERLAP)))
    return [round(start) for start in np.linspace(0, spare, steps + 1)]
