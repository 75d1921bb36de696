"""Reading a results file, in any format that objdet writes, or as a plain COCO results list."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NotRequired

from typing_extensions import TypedDict

from objdet.datasets import Dataset, Sample
from objdet.datasets import coco as coco_file
from objdet.datasets.records import to_rle
from objdet.errors import ObjdetError, first_line, import_extra
from objdet.files.text import read_json, read_lines, read_text
from objdet.results import coco
from objdet.scoring.rows import Row

_BOX = ("x1", "y1", "x2", "y2")
_CSV_COLUMNS = {"image", "width", "height", "class_id", "label", "score", *_BOX}


class ResultsFile(NamedTuple):
    """Rows as in JSON Lines, and the model's class names if the file lists them."""

    rows: Iterable[Row]
    labels: Sequence[str] | None = None


class _Detection(coco_file.Entry):
    score: coco_file.Number
    box_score: NotRequired[coco_file.Number]


class _Image(coco_file.Image):
    frame: NotRequired[int]


class _Detections(TypedDict):
    images: list[_Image]
    categories: list[coco_file.Category]
    annotations: list[_Detection]
    errors: NotRequired[list[Row]]


def read_results_file(path: Path, dataset: Dataset) -> ResultsFile:
    """A plain list names neither images nor classes, so `dataset` explains its ids."""
    match path.suffix.lower():
        case ".jsonl":
            return ResultsFile(_json_lines(path))
        case ".csv":
            return ResultsFile(_csv_rows(path))
        case ".parquet":
            return _parquet(path)
    content = read_json(path)
    if isinstance(content, list):
        return _coco_list(content, dataset, path)
    return _coco_dataset(content, path)


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), start=1):
        try:
            yield json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ObjdetError(f"{path}: row {number} is not valid JSON: {error}") from error


def _parquet(path: Path) -> ResultsFile:
    parquet = import_extra("pyarrow.parquet", "parquet", "reading a .parquet file")
    try:
        table = parquet.read_table(path)
        labels = json.loads((table.schema.metadata or {}).get(b"labels", "null"))
    except (OSError, ValueError) as error:
        raise ObjdetError(f"cannot read {path}: {first_line(error)}") from error
    return ResultsFile(
        (row for batch in table.to_batches(256) for row in batch.to_pylist()), labels
    )


def _csv_rows(path: Path) -> Iterable[Row]:
    text = read_text(path).lstrip()
    # A spreadsheet saves with semicolons where numbers are written with commas.
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # A mask may be long.
    lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header = [name.strip().lower() for name in next(lines, [])]
    if missing := _CSV_COLUMNS.difference(header):
        raise ObjdetError(
            f"{path} is not a results file: its first line names no column {min(missing)!r}"
        )
    rows: dict[tuple[str, str], Row] = {}
    for line in filter(any, lines):
        cells = defaultdict(str, zip(header, map(str.strip, line), strict=False))
        try:
            row = _csv_row(cells, "." if delimiter == "," else ",")
        except ValueError as error:
            raise ObjdetError(f"{path}, line {lines.line_num}: {error}") from error
        key = (row["image"], "error" if "error" in row else cells["frame"])
        if (first := rows.setdefault(key, row)) is not row and "detections" in row:
            first["detections"] += row["detections"]
    return rows.values()


def _csv_row(cells: Mapping[str, str], decimal_mark: str) -> Row:
    """One line, as a row with at most one detection."""

    def number(column: str) -> float:
        try:
            return float(cells[column].replace(decimal_mark, "."))
        except ValueError:
            raise ValueError(f"{column} must be a number, not {cells[column]!r}") from None

    image = cells["image"].removeprefix("'")
    if cells["error"]:
        return {"image": image, "error": cells["error"]}
    row: Row = {"image": image, "frame": number("frame") if cells["frame"] else None}
    row |= {"width": int(number("width")), "height": int(number("height")), "detections": []}
    if cells["label"] or cells["score"]:
        row["detections"].append({
            "class_id": int(number("class_id")),
            "label": cells["label"].removeprefix("'"),
            "score": number("score"),
            "box": [number(corner) for corner in _BOX],
            "mask": json.loads(cells["mask"]) if cells["mask"] else None,
            "mask_score": number("mask_score") if cells["mask_score"] else None,
        })  # fmt: skip
    return row


def _coco_dataset(content: Any, path: Path) -> ResultsFile:
    file = coco_file.validated(_Detections, content, f"{path} is not a file of scored detections")
    coco_file.check_ids(file["images"], file["categories"], file["annotations"], path)
    labels = [category["name"] for category in file["categories"]]
    class_of = {category["id"]: class_id for class_id, category in enumerate(file["categories"])}
    by_image = defaultdict(list)
    for entry in file["annotations"]:
        by_image[entry["image_id"]].append(entry)

    def rows() -> Iterator[Row]:
        yield from file.get("errors", ())
        for image in file["images"]:
            size = (image.get("width") or 0, image.get("height") or 0)
            if not all(size):
                raise ObjdetError(f"{path} gives no size for {image['file_name']}")
            row = _coco_row(image["file_name"], size, by_image[image["id"]], class_of, labels, path)
            yield row | {"frame": image.get("frame")}

    return ResultsFile(rows(), labels)


def _coco_list(content: Any, dataset: Dataset, path: Path) -> ResultsFile:
    entries = coco_file.validated(list[_Detection], content, f"{path} is not a COCO results list")
    class_of = _category_ids(dataset, {entry["category_id"] for entry in entries}, path)
    samples = _samples_by_id(dataset)
    by_sample = defaultdict(list)
    for entry in entries:
        if (sample := samples.get(entry["image_id"])) is None:
            raise ObjdetError(
                f"{path} has the image id {entry['image_id']}, which is not that of one image in "
                f"{dataset.path}" + (f", split {dataset.split}" if dataset.split else "")
            )
        if entry["category_id"] in class_of:
            by_sample[sample].append(entry)
    rows = (
        _coco_row(str(s.path), (s.width, s.height), by_sample[s], class_of, dataset.labels, path)
        for s in dataset.samples
    )
    return ResultsFile(rows, dataset.labels)


def _category_ids(dataset: Dataset, used: set[int | str], path: Path) -> Mapping[int | str, int]:
    if dataset.format == "Pascal VOC":
        raise ObjdetError(
            f"{path} numbers its classes, and Pascal VOC labels do not; score results that name "
            "them, as those of objdet predict do"
        )
    class_of: Mapping[int | str, int] = dataset.category_ids or {
        id_: class_id for class_id, id_ in enumerate(coco.category_ids(dataset.labels))
    }
    # A dataset may keep just some of COCO's categories. Any other stray id shows a shifted count.
    cocos = dict(zip(coco.LABELS, coco.CATEGORY_IDS, strict=True))
    is_coco = all(cocos.get(dataset.labels[class_id]) == id_ for id_, class_id in class_of.items())
    allowed = {*class_of, *(range(1, max(coco.CATEGORY_IDS) + 1) if is_coco else ())}
    if unknown := used - allowed:
        first = next(iter(class_of))
        raise ObjdetError(
            f"{path} has the category id {unknown.pop()}, which {dataset.path} does not; there, "
            f"ids start with {first} for {dataset.labels[class_of[first]]}"
        )
    return class_of


def _samples_by_id(dataset: Dataset) -> dict[int | str, Sample | None]:
    """By COCO's id, and by name, with or without its suffix; None where two share one."""
    samples: dict[int | str, Sample | None] = {}
    for sample in dataset.samples:
        stem = sample.path.stem
        is_numbered = sample.id is None and stem.isdecimal()
        for key in (sample.path.name, int(stem) if is_numbered else stem):
            samples[key] = None if key in samples else sample
    return samples | {sample.id: sample for sample in dataset.samples if sample.id is not None}


def _coco_row(
    image: str,
    size: tuple[int, int],
    entries: Sequence[_Detection],
    class_of: Mapping[int | str, int],
    labels: Sequence[str],
    path: Path,
) -> Row:
    detections = []
    for entry in entries:
        box, shape = coco_file.shapes_of(entry, size, path)
        class_id, score = class_of[entry["category_id"]], entry["score"]
        found = {"class_id": class_id, "label": labels[class_id], "score": score, "box": box}
        if shape or "segmentation" in entry:
            found["mask"] = shape if isinstance(shape, dict) else to_rle(shape or [], *size)
        if "box_score" in entry:
            found |= {"score": entry["box_score"], "mask_score": score}
        detections.append(found)
    return {"image": image, "width": size[0], "height": size[1], "detections": detections}
