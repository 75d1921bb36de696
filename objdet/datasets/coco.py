"""COCO annotation files, as COCO, Roboflow, CVAT and Label Studio write them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)
from typing_extensions import TypedDict

from objdet.datasets.checks import image_size
from objdet.datasets.folder import Folder, all_found, slashed
from objdet.datasets.records import Annotation, Dataset, Segmentation, enclosing_box, make_sample
from objdet.datasets.splits import Readers, split_folder, standard_name
from objdet.errors import ObjdetError
from objdet.files.text import read_json
from objdet.results.masks import Mask

_Shape = TypeVar("_Shape")
Id = Annotated[int | str, Field(union_mode="left_to_right")]
Number = Annotated[float, Field(allow_inf_nan=False)]

# Files with these names are taken for annotations unread: COCO's own are hundreds of megabytes.
_USUAL_NAME = re.compile(r"instances_.*\.json|.*\.coco\.json")


def _nested(shape: Any) -> Any:
    """Some tools write an object's only polygon without a list around it."""
    is_flat = isinstance(shape, list) and shape and not isinstance(shape[0], list)
    return [shape] if is_flat else shape or None


class Image(TypedDict):
    id: Id
    file_name: str
    width: NotRequired[NonNegativeInt | None]
    height: NotRequired[NonNegativeInt | None]


class Category(TypedDict):
    id: Id
    name: Annotated[str, Field(coerce_numbers_to_str=True)]
    supercategory: NotRequired[Any]


class Rle(TypedDict):
    size: tuple[PositiveInt, PositiveInt]
    counts: str | list[NonNegativeInt]


class Entry(TypedDict):
    """What an annotation and a detection have in common."""

    image_id: Id
    category_id: Id
    bbox: NotRequired[
        Annotated[
            tuple[Number, Number, Number, Number] | None, BeforeValidator(lambda box: box or None)
        ]
    ]
    segmentation: NotRequired[Annotated[list[list[Number]] | Rle | None, BeforeValidator(_nested)]]


class _Truth(Entry):
    area: NotRequired[Number | None]
    iscrowd: NotRequired[bool | None]


class _File(TypedDict):
    images: list[Image]
    categories: list[Category]
    annotations: list[_Truth]


def validated(shape: type[_Shape], content: Any, refusal: str) -> _Shape:
    try:
        return TypeAdapter(shape).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise ObjdetError(f"{refusal}: at {place}: {first['msg'].lower()}") from None


def check_ids(
    images: Sequence[Image], categories: Sequence[Category], entries: Sequence[Entry], path: Path
) -> None:
    for kind, listed, used in (
        ("image", [image["id"] for image in images], {e["image_id"] for e in entries}),
        ("category", [one["id"] for one in categories], {e["category_id"] for e in entries}),
    ):
        if repeated := [id_ for id_, count in Counter(listed).items() if count > 1]:
            raise ObjdetError(f"{path}: the {kind} id {repeated[0]} is listed twice")
        if unknown := used.difference(listed):
            raise ObjdetError(f"{path}: an annotation has the unlisted {kind} id {unknown.pop()}")


def shapes_of(
    entry: Entry, size: tuple[int, int], path: Path
) -> tuple[Sequence[float], Segmentation | None]:
    """An entry's corners, which are its mask's if it has no box, and its mask if it has one."""
    shape: Any = entry.get("segmentation")
    where = f"{path}: a mask of image {entry['image_id']}"
    if isinstance(shape, list):
        shape = [polygon for polygon in shape if polygon] or None
        # pycocotools takes memory for each pixel of an outline, however far outside it runs.
        reach = 10 * max(size)
        if any(max(polygon) > reach or min(polygon) < -reach for polygon in shape or ()):
            raise ObjdetError(f"{where} lies far outside its {size[0]} x {size[1]} pixels")
    elif shape:
        counts = shape["counts"]
        is_whole = isinstance(counts, str) or sum(counts) == size[0] * size[1]
        if shape["size"] != size[::-1] or not is_whole:
            raise ObjdetError(f"{where} does not cover its {size[0]} x {size[1]} pixels")

    if box := entry.get("bbox"):
        return (box[0], box[1], box[0] + box[2], box[1] + box[3]), shape
    if shape is None:
        raise ObjdetError(f"{path}: an object in image {entry['image_id']} has no bbox and no mask")
    if isinstance(shape, list):
        return enclosing_box(shape), shape
    window, left, top = Mask.from_rle(shape).to_window()
    return (left, top, left + window.shape[1], top + window.shape[0]), shape


def find_files(folder: Folder, *, by_objdet: bool = False) -> list[Path]:
    """The annotation files in a folder; or else the results files that could serve as such."""
    files = folder.files(".json")
    if usual := [file for file in files if _USUAL_NAME.fullmatch(file.name)]:
        return usual

    def is_wanted(content: Any) -> bool:
        if not (isinstance(content, dict) and content.keys() >= _File.__required_keys__):
            return False
        return by_objdet == ("objdet_format" in str(content.get("info")))

    return [file for file in files if is_wanted(read_json(file))]


def readers(files: Sequence[Path], root: Path, images: Folder, *, open_images: bool) -> Readers:
    names = [_split_name(file, root) for file in files]
    if len(files) == 1 and not standard_name(names[0]):
        names = [""]
    elif len(set(names)) < len(files):
        names = [file.relative_to(root).with_suffix("").as_posix() for file in files]
    return {
        name: partial(_read, file, images, name, open_images)
        for name, file in zip(names, files, strict=True)
    }


def _split_name(file: Path, root: Path) -> str:
    """As in instances_val2017.json, valid/_annotations.coco.json or cells-test.json."""
    stem = file.stem.removeprefix("instances_")
    words = [stem, split_folder(file, root), *re.split(r"[\W_]+", stem)]
    return next(filter(standard_name, words), stem)


def _read(path: Path, folder: Folder, split: str, open_images: bool) -> Dataset:
    content = validated(_File, read_json(path), f"{path} is not a COCO annotation file")
    check_ids(content["images"], content["categories"], content["annotations"], path)
    labels, class_of = _classes(content)
    by_image = defaultdict(list)
    for truth in content["annotations"]:
        by_image[truth["image_id"]].append(truth)

    # Equal scores rank by image, and COCO's order of images is that of their ids.
    images = sorted(content["images"], key=lambda image: _order(image["id"]))
    names = [image["file_name"] for image in images]
    sizes = [(image.get("width") or 0, image.get("height") or 0) for image in images]
    found = folder.locate(names, path.parent, split)
    if not open_images:
        found = [
            file or (folder.root / slashed(name) if all(size) else None)
            for file, name, size in zip(found, names, sizes, strict=True)
        ]

    samples = []
    for image, file, stated in zip(
        images, all_found(names, found, folder.root), sizes, strict=True
    ):
        size = image_size(file, stated, open_image=open_images)
        annotations = [
            Annotation(
                class_of[truth["category_id"]],
                *shapes_of(truth, size, path),
                area=truth.get("area"),
                is_crowd=bool(truth.get("iscrowd")),
            )
            for truth in by_image[image["id"]]
        ]
        samples.append(make_sample(file, size, annotations, image["id"]))
    return Dataset(path, "COCO", labels, tuple(samples), category_ids=class_of)


def _classes(content: _File) -> tuple[tuple[str, ...], dict[int | str, int]]:
    """The names by rising id, and each category's place among them."""
    categories = sorted(content["categories"], key=lambda category: _order(category["id"]))
    # Roboflow starts with a category 0 that only stands for the others' parent.
    if (
        categories
        and categories[0]["id"] == 0
        and any(other.get("supercategory") == categories[0]["name"] for other in categories[1:])
        and all(truth["category_id"] != 0 for truth in content["annotations"])
    ):
        del categories[0]
    labels = tuple(dict.fromkeys(category["name"] for category in categories))
    places = {name: place for place, name in enumerate(labels)}
    return labels, {category["id"]: places[category["name"]] for category in categories}


def _order(id_: int | str) -> tuple[bool, int | str]:
    return isinstance(id_, str), id_
