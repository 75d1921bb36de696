"""Noticing labels that do not fit their images, against which any model would score 0."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from objdet.datasets.records import Dataset, Segmentation
from objdet.errors import ObjdetError
from objdet.images.size import upright_size

_LARGEST_FRACTION = 1.05  # A normalised shape may overhang its image a little.
# Real datasets have a few boxes that leave their image, and most of those by a pixel or two.
_STRAY_SHARE = 0.1
_OVERHANG = 1.02

_CONVENTIONS = {
    "COCO": "COCO's boxes are x, y, width and height, and all is in pixels",
    "YOLO": "YOLO's boxes are centre x, centre y, width and height, from 0 to 1",
    "Pascal VOC": "Pascal VOC's boxes are corners, in pixels",
}


def image_size(path: Path, stated: tuple[int, int], *, open_image: bool) -> tuple[int, int]:
    """An image's width and height. `stated` is what its labels say, with 0 for unknown."""
    if all(stated) and not open_image:
        return stated
    size = upright_size(path)
    check_size(path, size, (stated[0] or size[0], stated[1] or size[1]))
    return size


def check_size(path: Path, upright: tuple[int, int], stated: tuple[int, int]) -> None:
    if stated != upright:
        cause = "ignoring its EXIF orientation" if stated == upright[::-1] else "at another size"
        raise ObjdetError(
            f"{path} is {upright[0]} x {upright[1]} when upright, but the annotations say "
            f"{stated[0]} x {stated[1]}: it was labelled {cause}"
        )


def check_units(dataset: Dataset) -> None:
    owners = [sample for sample in dataset.samples for _ in sample.boxes]
    if not owners:
        cause = "every box is empty" if dataset.empty_boxes else "it has no annotations"
        part = f", split {dataset.split}" if dataset.split else ""
        raise ObjdetError(f"{dataset.path}{part}: {cause}")
    corners = np.concatenate([sample.boxes for sample in dataset.samples])
    starts, ends = corners[:, :2], corners[:, 2:]
    extents = ends - starts
    frames = np.array([(sample.width, sample.height) for sample in owners], float)

    def refusal(flagged: ArrayLike, problem: str) -> ObjdetError:
        first = int(np.argmax(flagged))
        (x, y), (width, height) = starts[first], extents[first]
        return ObjdetError(
            f"{dataset.path}: {problem}, as with the box of {width:g} x {height:g} at {x:g}, {y:g} "
            f"in {owners[first].path.name}; {_CONVENTIONS[dataset.format]}"
        )

    if (negative := (extents < 0).any(1)).any():
        raise refusal(negative, "some boxes have a negative width or height")
    if dataset.format != "YOLO":
        numbers = np.hstack([starts, extents])
        is_tiny = (np.abs(numbers) <= _LARGEST_FRACTION).all(1)
        if is_tiny.all() or (is_tiny & (numbers % 1 != 0).any(1)).any():
            raise refusal(is_tiny, "boxes seem to be normalised to 0..1")
        shapes = (shape for sample in dataset.samples for shape in sample.segmentations)
        normalised = np.fromiter(map(_is_normalised, shapes), bool) & (extents.max(1) > 2)
        if normalised.any():
            raise refusal(normalised, "polygons seem to be normalised to 0..1")

    overhangs = (ends > frames * _OVERHANG).any(1)
    if dataset.format == "COCO" and overhangs.mean() > _STRAY_SHARE:
        if ((starts <= extents) & (extents <= frames * _OVERHANG)).all():
            raise refusal(overhangs, "boxes seem to be corners, x1, y1, x2, y2")
        margins = frames * (_OVERHANG - 1)
        if (extents / 2 <= np.minimum(starts, frames - starts) + margins).all():
            raise refusal(overhangs, "x and y seem to be the boxes' centres, not their top left")
    if (outside := (starts >= frames).any(1)).mean() > _STRAY_SHARE:
        raise refusal(outside, "many boxes lie outside their images")


def _is_normalised(shape: Segmentation | None) -> bool:
    return isinstance(shape, list) and 0 < max(map(max, shape)) <= _LARGEST_FRACTION
