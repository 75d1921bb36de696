"""Noticing annotations that are not in COCO's units, against which any model would score 0."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from objdet.datasets.annotations import Annotation, Dataset
from objdet.errors import ObjdetError
from objdet.scoring.sources import StrPath

_LARGEST_FRACTION = 1.05  # A normalised shape may overhang its image a little.
# Real datasets have a few boxes that leave their image, and most of those by a pixel or two.
_STRAY_SHARE = 0.1
_OVERHANG = 1.02


def check_geometry(
    dataset: Dataset, sizes: Mapping[int | str, tuple[int, int]], path: StrPath
) -> None:
    """`sizes` has each image's width and height by its id, and zeros where they are unknown."""
    annotations = dataset["annotations"]
    boxes = np.array([annotation["bbox"] for annotation in annotations])
    starts, extents = boxes[:, :2], boxes[:, 2:]
    frames = np.array([sizes[annotation["image_id"]] for annotation in annotations], float)
    frames[frames == 0] = np.inf

    def refusal(flagged: ArrayLike, problem: str) -> ObjdetError:
        first = annotations[int(np.argmax(flagged))]
        return ObjdetError(
            f"{path}: {problem}, as with the box {list(first['bbox'])} in image "
            f"{first['image_id']}; COCO's boxes are x, y, width and height, and all is in pixels"
        )

    if (negative := (extents < 0).any(1)).any():
        raise refusal(negative, "some boxes have a negative width or height")
    if (empty := (extents == 0).any(1)).all():
        raise refusal(empty, "every box is empty")
    is_tiny = (np.abs(boxes) <= _LARGEST_FRACTION).all(1) & ~empty
    if is_tiny.all() or (is_tiny & (boxes % 1 != 0).any(1)).any():
        raise refusal(is_tiny, "boxes seem to be normalised to 0..1")
    if any(normalised := list(map(_has_normalised_polygons, annotations))):
        raise refusal(normalised, "polygons seem to be normalised to 0..1")

    overhangs = (starts + extents > frames * _OVERHANG).any(1)
    fit_as_corners = ((starts <= extents) & (extents <= frames * _OVERHANG)).all()
    margins = frames * (_OVERHANG - 1)
    fit_as_centres = (extents / 2 <= np.minimum(starts, frames - starts) + margins).all()
    if overhangs.mean() > _STRAY_SHARE:
        if fit_as_corners:
            raise refusal(overhangs, "boxes seem to be corners, x1, y1, x2, y2")
        if fit_as_centres:
            raise refusal(overhangs, "x and y seem to be the boxes' centres, not their top left")
    if (outside := (starts >= frames).any(1)).mean() > _STRAY_SHARE:
        raise refusal(outside, "many boxes lie outside their images")


def _has_normalised_polygons(annotation: Annotation) -> bool:
    polygons = annotation.get("segmentation")
    if not isinstance(polygons, list) or max(annotation["bbox"][2:]) <= 2:
        return False
    return (
        0 < max((max(polygon, default=0) for polygon in polygons), default=0) <= _LARGEST_FRACTION
    )
