"""Class names from a list, a text file or a COCO annotation file."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from objdet.errors import ObjdetError
from objdet.files.paths import expand_home
from objdet.files.text import read_json, read_lines

LabelSource: TypeAlias = Sequence[str] | str | PathLike[str]


@dataclass(frozen=True)
class LabelList:
    """Class names in order, with their category ids if they came from an annotation file.

    `first_is_used` says whether that file has objects of its first category, if it shows either.
    Roboflow's exports start with a category 0 that only stands for the others' parent.
    """

    names: tuple[str, ...]
    ids: tuple[int, ...] | None = None
    first_is_used: bool | None = None


def read_labels(labels: LabelSource) -> tuple[str, ...]:
    """The names in a list, a text file (one a line), a JSON list or a COCO file (by rising id)."""
    return read_label_list(labels).names


def read_label_list(labels: LabelSource) -> LabelList:
    if not isinstance(labels, str | PathLike):
        return LabelList(_checked_names(labels, "labels"))
    path = expand_home(labels)
    if path.suffix.lower() != ".json":
        return LabelList(_names_in_text(path))
    content = read_json(path)
    if isinstance(content, list):
        return LabelList(_checked_names(content, str(path)))
    return _categories(content, path)


def _names_in_text(path: Path) -> tuple[str, ...]:
    if path.suffix.lower() in (".yaml", ".yml"):
        raise ObjdetError(f"{path}: labels are not read from YAML; put one name on each line")
    names = list(read_lines(path))
    if names and names[0].startswith(("{", '["')):
        raise ObjdetError(f"{path} seems to be JSON; give it a name that ends in .json")
    if len(names) == 1 and any(separator in names[0] for separator in ",;\t"):
        raise ObjdetError(f"{path} seems to have several names on one line; put each on its own")
    return _checked_names(names, str(path))


def _categories(content: Any, path: Path) -> LabelList:
    try:
        categories = {int(row["id"]): row["name"] for row in content["categories"]}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ObjdetError(
            f"{path} is neither a list of names nor a COCO annotation file, "
            "which has 'categories' with an 'id' and a 'name' each"
        ) from error
    if len(categories) < len(content["categories"]):
        raise ObjdetError(f"{path} gives two categories the same id")
    ids = tuple(sorted(categories))
    names = _checked_names([categories[number] for number in ids], str(path))
    return LabelList(names, ids, _is_used(ids[0], names[0], content))


def _is_used(category: int, name: str, content: dict[str, Any]) -> bool | None:
    annotations = content.get("annotations")
    if annotations and isinstance(annotations, list):
        spellings = (category, str(category))
        return any(
            isinstance(row, dict) and row.get("category_id") in spellings for row in annotations
        )
    parents = [row.get("supercategory") for row in content["categories"] if row["name"] != name]
    return False if name in parents else None


def _checked_names(names: object, source: str) -> tuple[str, ...]:
    if not isinstance(names, Iterable) or isinstance(names, Mapping | Set | bytes):
        raise ObjdetError(
            f"{source} must be a list of names in class order, or a file's path, "
            f"not {type(names).__name__}"
        )
    listed = list(names)
    if not listed:
        raise ObjdetError(f"{source} has no class names")
    for position, name in enumerate(listed):
        if not isinstance(name, str) or not name.strip():
            raise ObjdetError(f"{source} has {name!r} where the name of class {position} belongs")
    return tuple(map(str, listed))
