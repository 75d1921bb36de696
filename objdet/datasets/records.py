"""A dataset as evaluation and training see it, whichever format it came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask  # type: ignore[import-untyped]

from objdet.results.masks import Mask

Format: TypeAlias = Literal["COCO", "YOLO", "Pascal VOC"]
# Polygons, each as x, y, x, y, ... in pixels; or a COCO RLE.
Segmentation: TypeAlias = list[list[float]] | Mapping[str, Any]


class Annotation(NamedTuple):
    """One object as a format's reader finds it. `box` is x1, y1, x2, y2 in pixels."""

    class_id: int
    box: Sequence[float]
    segmentation: Segmentation | None = None
    area: float | None = None
    is_crowd: bool = False
    is_difficult: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """An image and its N objects, in pixels of the upright image.

    `boxes` is N x 4: x1, y1, x2, y2, as annotated, so one may overhang the image. A crowd, or an
    object marked difficult, need not be found. `areas` are COCO's where it gives them, and else the
    boxes'. `id` is the image's in a COCO file. `empty_boxes` counts those of zero size, left out.
    """

    path: Path
    width: int
    height: int
    boxes: NDArray[np.float64]
    class_ids: NDArray[np.int64]
    is_crowd: NDArray[np.bool_]
    is_difficult: NDArray[np.bool_]
    areas: NDArray[np.float64]
    segmentations: tuple[Segmentation | None, ...]
    id: int | str | None = None
    empty_boxes: int = 0

    @property
    def is_optional(self) -> NDArray[np.bool_]:
        """For each object, whether finding it and missing it both count for nothing."""
        return self.is_crowd | self.is_difficult

    def masks(self) -> list[Mask | None]:
        """Each object's mask, if it has one. Polygons are filled anew at each call."""
        return [
            None if shape is None else Mask.from_rle(to_rle(shape, self.width, self.height))
            for shape in self.segmentations
        ]


@dataclass(frozen=True, eq=False)
class Dataset:
    """One split of a dataset, or all of one that has none. A sample's `class_ids` index `labels`.

    `category_ids` gives the class of each id in a COCO file. `unlabelled_images` have no label
    file, and so no objects; `unused_label_files` have no image.
    """

    path: Path
    format: Format
    labels: tuple[str, ...]
    samples: tuple[Sample, ...] = field(repr=False)
    split: str | None = None
    category_ids: Mapping[int | str, int] = field(default_factory=dict, repr=False)
    unlabelled_images: int = 0
    unused_label_files: int = 0

    @property
    def empty_boxes(self) -> int:
        return sum(sample.empty_boxes for sample in self.samples)

    @property
    def has_masks(self) -> bool:
        """Whether every object has a mask."""
        return all(None not in sample.segmentations for sample in self.samples)


def make_sample(
    path: Path,
    size: tuple[int, int],
    annotations: Sequence[Annotation],
    image_id: int | str | None = None,
) -> Sample:
    kept = [one for one in annotations if one.box[0] != one.box[2] and one.box[1] != one.box[3]]
    areas = [
        max(0.0, one.area or (one.box[2] - one.box[0]) * (one.box[3] - one.box[1])) for one in kept
    ]
    return Sample(
        path,
        *size,
        boxes=np.array([one.box for one in kept], np.float64).reshape(-1, 4),
        class_ids=np.array([one.class_id for one in kept], np.int64),
        is_crowd=np.array([one.is_crowd for one in kept], bool),
        is_difficult=np.array([one.is_difficult for one in kept], bool),
        areas=np.array(areas, np.float64),
        segmentations=tuple(one.segmentation for one in kept),
        id=image_id,
        empty_boxes=len(annotations) - len(kept),
    )


def to_rle(segmentation: Segmentation, width: int, height: int) -> dict[str, Any]:
    """As compressed RLE. Polygons are filled by pycocotools, whose filling defines COCO's masks."""
    if not isinstance(segmentation, list):
        return dict(Mask.from_rle(segmentation).to_rle())
    # Fewer than three points enclose nothing, and pycocotools would read two as a box.
    polygons = [polygon for polygon in segmentation if len(polygon) >= 6] or [[0.0] * 6]
    return dict(coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)))


def enclosing_box(polygons: Sequence[Sequence[float]]) -> tuple[float, float, float, float]:
    xs = [x for polygon in polygons for x in polygon[::2]]
    ys = [y for polygon in polygons for y in polygon[1::2]]
    return min(xs, default=0), min(ys, default=0), max(xs, default=0), max(ys, default=0)
