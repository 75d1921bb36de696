"""The result files that are made from a run's rows: COCO, CSV and Parquet."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from objdet.errors import ObjdetError, import_extra
from objdet.results import Mask, coco
from objdet.scoring.image_ids import assign_ids, written_ids
from objdet.scoring.rows import Row

FORMAT_VERSION = 1

# Each call reads the rows again from the start, so that no writer has to hold them.
Rows: TypeAlias = Callable[[], Iterator[Row]]

CSV_COLUMNS = (
    "image", "frame", "time", "width", "height", "class_id", "label", "score",
    "x1", "y1", "x2", "y2", "mask_score", "mask", "error",
)  # fmt: skip
_IMAGE_FIELDS: tuple[str, ...] = ("width", "height", "frame", "time")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_ROW_GROUP = 2048  # Images held in memory at once; with masks, that is some tens of megabytes.


def write_coco(
    path: Path, rows: Rows, labels: Sequence[str], earlier: Path, polygons: bool
) -> None:
    """A COCO dataset whose annotations carry scores. Images keep their ids from `earlier`."""
    category_ids = coco.category_ids(labels)
    categories = ({"id": id_, "name": name} for id_, name in zip(category_ids, labels, strict=True))
    images, errors = _coco_images(rows(), earlier)

    def annotations() -> Iterator[dict[str, Any]]:
        scored = (row for row in rows() if "error" not in row)
        pairs = (
            (image["id"], found)
            for image, row in zip(images, scored, strict=True)
            for found in row["detections"]
        )
        for number, (image_id, found) in enumerate(pairs, start=1):
            entry = coco.entry(found, image_id, category_ids[found["class_id"]], polygons=polygons)
            yield _annotation(number, entry, found.get("mask"))

    info = {"description": "Detections by objdet", "objdet_format": FORMAT_VERSION}
    with path.open("w", encoding="ascii") as file:
        file.write(f'{{"info": {json.dumps(info)}')
        _write_list(file, "categories", categories)
        _write_list(file, "images", iter(images))
        _write_list(file, "annotations", annotations())
        _write_list(file, "errors", iter(errors))
        file.write("}\n")


def _coco_images(rows: Iterator[Row], earlier: Path) -> tuple[list[dict[str, Any]], list[Row]]:
    """The entries of `images`, and the error rows."""
    images: list[dict[str, Any]] = []
    errors: list[Row] = []
    for row in rows:
        if "error" in row:
            errors.append(row)
        else:
            facts = {name: row[name] for name in _IMAGE_FIELDS if name in row}
            images.append({"id": None, "file_name": row["image"], **facts})
    keys = [(image["file_name"], image.get("frame")) for image in images]
    for image, id_ in zip(images, assign_ids(keys, written_ids(earlier)), strict=True):
        image["id"] = id_
    return images, errors


def _annotation(number: int, entry: dict[str, Any], mask: dict[str, Any] | None) -> dict[str, Any]:
    """A results entry, with what a dataset needs besides."""
    _, _, width, height = entry["bbox"]
    area = Mask.from_rle(mask).area if mask else round(width * height, 4)
    place = {name: entry[name] for name in ("image_id", "category_id", "bbox")}
    return {"id": number, **place, "area": area, "iscrowd": 0} | entry


def _write_list(file: TextIO, name: str, items: Iterator[dict[str, Any]]) -> None:
    file.write(f',\n"{name}": [')
    for position, item in enumerate(items):
        file.write((",\n" if position else "\n") + json.dumps(item))
    file.write("]")


def write_csv(path: Path, rows: Rows, labels: Sequence[str]) -> None:
    """A line per detection, and one for each image that has none."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, CSV_COLUMNS)
        writer.writeheader()
        for row in rows():
            image = {name: row.get(name) for name in _IMAGE_FIELDS}
            image |= {"image": _as_text(row["image"]), "error": _as_text(row.get("error", ""))}
            lines = [image | _cells(found) for found in row.get("detections", ())]
            writer.writerows(lines or [image])


def _cells(found: dict[str, Any]) -> dict[str, Any]:
    return {
        "class_id": found["class_id"],
        "label": _as_text(found["label"]),
        "score": found["score"],
        **dict(zip(("x1", "y1", "x2", "y2"), found["box"], strict=True)),
        "mask_score": found.get("mask_score"),
        "mask": json.dumps(found["mask"]) if "mask" in found else None,
    }


def _as_text(cell: str) -> str:
    """An apostrophe before whatever a spreadsheet would run, and before an apostrophe."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def write_parquet(path: Path, rows: Rows, labels: Sequence[str]) -> None:
    """A row per image, with its detections nested."""
    pa, parquet = _import_parquet()
    text, whole, real = pa.string(), pa.int64(), pa.float64()
    mask = pa.struct({"size": pa.list_(whole), "counts": text})
    what = {"class_id": whole, "label": text, "score": real, "box": pa.list_(real)}
    detection = pa.struct(what | {"mask": mask, "mask_score": real})
    where = {"image": text, "frame": whole, "time": real, "width": whole, "height": whole}
    schema = pa.schema(
        where | {"detections": pa.list_(detection), "error": text},
        metadata={"objdet_format": str(FORMAT_VERSION), "labels": json.dumps(labels)},
    )
    remaining = map(_with_valid_text, rows())
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        while group := list(islice(remaining, _ROW_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))


def _import_parquet() -> tuple[Any, Any]:
    purpose = "a .parquet output"
    return (
        import_extra("pyarrow", "parquet", purpose),
        import_extra("pyarrow.parquet", "parquet", purpose),
    )


def _with_valid_text(row: Row) -> Row:
    return row | {
        name: row[name].encode("utf-8", "backslashreplace").decode()
        for name in ("image", "error")
        if name in row
    }


Writer: TypeAlias = Callable[[Path, Rows, Sequence[str]], None]


def writer_for(output: Path, *, polygons: bool) -> Writer | None:
    """What makes a draft of `output` from the rows. None for JSON Lines, which are the rows."""
    writers: dict[str, Writer | None] = {
        ".jsonl": None,
        ".json": partial(write_coco, earlier=output, polygons=polygons),
        ".csv": write_csv,
        ".parquet": write_parquet,
    }
    if (suffix := output.suffix.lower()) not in writers:
        raise ObjdetError(f"{output}: the output must end in .jsonl, .json, .csv or .parquet")
    if suffix == ".parquet":
        _import_parquet()
    return writers[suffix]
