"""A COCO annotation file, checked, as people and labelling tools write it."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, NotRequired

from pycocotools import mask as coco_mask  # type: ignore[import-untyped]
from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from objdet.errors import ObjdetError
from objdet.files.text import read_json

Id = Annotated[int | str, Field(union_mode="left_to_right")]
Number = Annotated[float, Field(allow_inf_nan=False)]


class Image(TypedDict):
    id: Id
    file_name: str
    width: NotRequired[NonNegativeInt | None]
    height: NotRequired[NonNegativeInt | None]


class Category(TypedDict):
    id: Id
    name: Annotated[str, Field(coerce_numbers_to_str=True)]


class Rle(TypedDict):
    size: tuple[PositiveInt, PositiveInt]
    counts: str | list[NonNegativeInt]


class Annotation(TypedDict):
    image_id: Id
    category_id: Id
    bbox: tuple[Number, Number, Number, Number]
    area: NotRequired[Number | None]
    iscrowd: NotRequired[bool | None]
    segmentation: NotRequired[list[list[Number]] | Rle | None]


class Dataset(TypedDict):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation]


def read_annotations(path: Path) -> Dataset:
    try:
        dataset = TypeAdapter(Dataset).validate_python(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise ObjdetError(
            f"{path} is not a COCO annotation file: at {place}: {first['msg'].lower()}"
        ) from None
    if not dataset["annotations"]:
        raise ObjdetError(f"{path} has no annotations to measure against")

    annotations = dataset["annotations"]
    for kind, listed, used in (
        ("image", [i["id"] for i in dataset["images"]], {a["image_id"] for a in annotations}),
        (
            "category",
            [c["id"] for c in dataset["categories"]],
            {a["category_id"] for a in annotations},
        ),
    ):
        if repeated := [id_ for id_, count in Counter(listed).items() if count > 1]:
            raise ObjdetError(f"{path}: the {kind} id {repeated[0]} is listed twice")
        if unknown := used.difference(listed):
            raise ObjdetError(f"{path}: an annotation has the unlisted {kind} id {unknown.pop()}")
    return dataset


def mask_of(annotation: Annotation, width: int, height: int) -> dict[str, Any]:
    """An annotation's mask as compressed RLE."""
    shape: Any = annotation["segmentation"]
    if isinstance(shape, list):
        # Fewer than three points enclose nothing, and pycocotools would read two as a box.
        polygons = [polygon for polygon in shape if len(polygon) >= 6] or [[0.0] * 6]
        return dict(coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)))
    counts = shape["counts"]
    if shape["size"] != (height, width) or (
        isinstance(counts, list) and sum(counts) != height * width
    ):
        raise ObjdetError(
            f"a mask of image {annotation['image_id']} does not cover its {width} x {height} pixels"
        )
    rle: Any = {"size": [height, width], "counts": counts}
    return dict(coco_mask.frPyObjects(rle, height, width) if isinstance(counts, list) else rle)
