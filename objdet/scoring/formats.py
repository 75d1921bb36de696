"""The result files that are made from a run's rows: COCO, CSV and Parquet."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from pycocotools import mask as coco_mask  # type: ignore[import-untyped]

from objdet.errors import ObjdetError, import_extra
from objdet.results import coco
from objdet.scoring.image_ids import assign_ids, written_ids
from objdet.scoring.rows import Row

FORMAT_VERSION = 1

# Each call reads the rows again from the start, so that no writer has to hold them.
Rows: TypeAlias = Callable[[], Iterator[Row]]

CSV_COLUMNS = (
    "image", "frame", "time", "width", "height", "class_id", "label", "score",
    "x1", "y1", "x2", "y2", "mask_score", "mask", "error",
)  # fmt: skip
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_ROW_GROUP = 2048


def write_coco(path: Path, rows: Rows, labels: Sequence[str], earlier: Path) -> None:
    """A COCO dataset whose annotations carry scores. Images keep their ids from `earlier`."""
    category_ids = coco.category_ids(labels)
    categories = ({"id": id_, "name": name} for id_, name in zip(category_ids, labels, strict=True))
    images, errors = _coco_images(rows(), earlier)

    def annotations() -> Iterator[dict[str, Any]]:
        scored = (row for row in rows() if "error" not in row)
        pairs = (
            (image[0], found)
            for image, row in zip(images, scored, strict=True)
            for found in row["detections"]
        )
        for number, (image_id, found) in enumerate(pairs, start=1):
            yield _annotation(number, coco.entry(found, image_id, category_ids[found["class_id"]]))

    fields = ("id", "file_name", "width", "height", "frame", "time")
    info = {"description": "Detections by objdet", "objdet_format": FORMAT_VERSION}
    with path.open("w", encoding="ascii") as file:
        file.write(f'{{"info": {json.dumps(info)}')
        _write_list(file, "categories", categories)
        _write_list(file, "images", (dict(zip(fields, image, strict=False)) for image in images))
        _write_list(file, "annotations", annotations())
        _write_list(file, "errors", iter(errors))
        file.write("}\n")


def _coco_images(rows: Iterator[Row], earlier: Path) -> tuple[list[list[Any]], list[Row]]:
    """Each image's id, name, size and place in its video; and the error rows."""
    images: list[list[Any]] = []
    errors: list[Row] = []
    for row in rows:
        if "error" in row:
            errors.append(row)
            continue
        moment = [row["frame"], row["time"]] if "frame" in row else []
        images.append([None, row["image"], row["width"], row["height"], *moment])
    keys = [(name, moment[0] if moment else None) for _, name, _, _, *moment in images]
    for image, id_ in zip(images, assign_ids(keys, written_ids(earlier)), strict=True):
        image[0] = id_
    return images, errors


def _annotation(number: int, entry: dict[str, Any]) -> dict[str, Any]:
    """A results entry, with what a dataset needs besides."""
    _, _, width, height = entry["bbox"]
    mask = entry.get("segmentation")
    area = int(coco_mask.area(mask)) if mask else round(width * height, 4)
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
        writer = csv.writer(file)
        writer.writerow(CSV_COLUMNS)
        for row in rows():
            start = [_as_text(row["image"]), *map(row.get, CSV_COLUMNS[1:5])]
            writer.writerows([*start, *_cells(found), None] for found in row.get("detections", ()))
            if not row.get("detections"):
                writer.writerow([*start, *[None] * 9, _as_text(row.get("error", ""))])


def _cells(found: dict[str, Any]) -> list[Any]:
    mask = json.dumps(found["mask"]) if "mask" in found else None
    what = [found["class_id"], _as_text(found["label"]), found["score"]]
    return [*what, *found["box"], found.get("mask_score"), mask]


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


def writer_for(output: Path) -> Writer | None:
    """What makes a draft of `output` from the rows. None for JSON Lines, which are the rows."""
    writers: dict[str, Writer | None] = {
        ".jsonl": None,
        ".json": partial(write_coco, earlier=output),
        ".csv": write_csv,
        ".parquet": write_parquet,
    }
    if (suffix := output.suffix.lower()) not in writers:
        raise ObjdetError(f"{output}: the output must end in .jsonl, .json, .csv or .parquet")
    if suffix == ".parquet":
        _import_parquet()
    return writers[suffix]
