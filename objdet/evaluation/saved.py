"""Saved results in place of a model: one for each image of a dataset."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from objdet.datasets import Dataset, Sample
from objdet.datasets.coco import validated
from objdet.datasets.folder import loose, shared_ending, slashed, some
from objdet.datasets.splits import standard_name
from objdet.errors import ObjdetError, unknown_name
from objdet.evaluation.classes import name_keys
from objdet.evaluation.results_file import read_results_file
from objdet.files.text import read_json
from objdet.options import BatchOptions, Options, choose_settings, class_ids
from objdet.results import Result, coco
from objdet.scoring.journal import RunRecord
from objdet.scoring.rows import Row, typed_options
from objdet.specs import Thresholds

_SUFFIXES = (".jsonl", ".json", ".csv", ".parquet")
_FILTERS = ("min_score", "max_detections", "classes")


class SavedResults(NamedTuple):
    """`chosen` are the ids of the classes that were looked for."""

    results: Iterable[Result]
    labels: Sequence[str]
    chosen: Sequence[int]
    has_masks: bool


def check_saved_options(path: Path, options: BatchOptions) -> None:
    if path.is_dir():
        raise ObjdetError(
            f"{path} is a folder, not a results file; YOLO label files have no scores to rank by"
        )
    if path.suffix.lower() not in _SUFFIXES:
        raise ObjdetError(
            f"{path} is not a results file, which ends in {', '.join(_SUFFIXES)}; "
            "for a model, pass what objdet.load returns"
        )
    for name, value in options.items():
        if name not in BatchOptions.__annotations__:
            raise TypeError(str(unknown_name("option", name, BatchOptions.__annotations__)))
        if name not in _FILTERS and value is not None and value is not False:
            raise ObjdetError(f"{name} needs a model; saved results take {', '.join(_FILTERS)}")


def read_saved(path: Path, dataset: Dataset, options: BatchOptions) -> SavedResults:
    record = _run_record(path)
    rows, listed = read_results_file(path, dataset)
    results = _results_of(dataset.samples, rows, record.root if record else "", path)
    labels = _labels(results, listed or (record.labels if record else None), dataset, path)
    chosen = class_ids(labels, record.settings.get("classes") if record else None)

    options = typed_options(options, labels)
    chosen = sorted({*chosen}.intersection(class_ids(labels, options.get("classes"))))
    min_score, most = options.get("min_score"), options.get("max_detections")
    filters = Options(min_score=min_score, max_detections=most, classes=chosen)
    everything = Thresholds(min_score=0, eval_min_score=0)
    min_scores = np.array(choose_settings(everything, labels, filters).min_scores, np.float32)
    with_masks = [result.masks is not None for result in results if len(result)]
    if min_score is not None or most is not None:
        results = [
            result[result.scores > min_scores[result.class_ids]][:most] for result in results
        ]
    return SavedResults(results, labels, chosen, has_masks=bool(with_masks) and all(with_masks))


def _run_record(path: Path) -> RunRecord | None:
    """What objdet keeps beside its output, if the two are still together."""
    if not (file := path.with_name(f"{path.name}.run.json")).is_file():
        return None
    return validated(RunRecord, read_json(file), f"{file} is not the record of a run")


def _results_of(
    samples: Sequence[Sample], rows: Iterable[Row], root: str, path: Path
) -> list[Result]:
    """Each sample gets the row whose path ends most like its own. Other rows are passed over."""
    by_file: dict[str, list[tuple[list[str], Result | str]]] = {
        loose(sample.path.name): [] for sample in samples
    }
    for row in rows:
        if not (isinstance(row, dict) and isinstance(row.get("image"), str)):
            raise ObjdetError(f"{path} is not a results file: a row does not name its image")
        parts = slashed(f"{root}/{row['image']}").split("/")
        if (namesakes := by_file.get(loose(parts[-1]))) is not None and not row.get("frame"):
            try:
                namesakes.append((parts, row.get("error") or Result.from_dict(row)))
            except ObjdetError as error:
                raise ObjdetError(f"{path}, {row['image']}: {error}") from error

    endings = {file: _by_ending(namesakes) for file, namesakes in by_file.items()}
    results, missing = [], []
    owners: dict[int, Sample] = {}
    for sample in samples:
        closest = _closest(sample.path.parts, endings[loose(sample.path.name)])
        if len(closest) > 1:
            raise ObjdetError(f"{path} has {len(closest)} rows that could be that of {sample.path}")
        if not closest:
            missing.append(sample.path.name)
        elif not isinstance(result := closest[0], Result):
            raise ObjdetError(f"{path} has an error in place of {sample.path.name}: {result}")
        elif (other := owners.setdefault(id(result), sample)).path != sample.path:
            raise ObjdetError(f"{path} has only one row for {other.path} and {sample.path}")
        else:
            results.append(result)
    if missing:
        raise ObjdetError(
            f"{path} has no row for {len(missing)} of the {len(samples)} annotated images: "
            f"{some(missing)}"
        )
    return results


_Named = tuple[list[str], Result | str]


def _by_ending(namesakes: Sequence[_Named]) -> dict[tuple[str, ...], list[_Named]]:
    """Each row under every ending of its path: a thousand folders may each hold a 0001.jpg."""
    by_ending = defaultdict(list)
    for named in namesakes:
        parts = tuple(map(loose, named[0]))
        for length in range(1, len(parts) + 1 if len(namesakes) > 1 else 2):
            by_ending[parts[-length:]].append(named)
    return by_ending


def _closest(
    image: Sequence[str], by_ending: dict[tuple[str, ...], list[_Named]]
) -> list[Result | str]:
    found: list[_Named] = []
    for length in range(1, len(image) + 1):
        if not (longer := by_ending.get(tuple(map(loose, image[-length:])))):
            break
        found = longer
    exact = [named for named in found if named[0][-1] == image[-1]]
    return [result for parts, result in exact or found if not _is_of_other_split(parts, image)]


def _is_of_other_split(row: Sequence[str], image: Sequence[str]) -> bool:
    """As with train/images/1.jpg and val/images/1.jpg."""
    shared = shared_ending(row, image)
    if shared in (len(row), len(image)):
        return False
    splits = {standard_name(row[-shared - 1]), standard_name(image[-shared - 1])}
    return len(splits) == 2 and None not in splits


def _labels(
    results: Sequence[Result], listed: Sequence[str] | None, dataset: Dataset, path: Path
) -> list[str]:
    """The model's class names. Where no file lists them, it is taken to know every category."""
    seen: dict[int, str] = {}
    for result in results:
        for class_id in set(result.class_ids.tolist()):
            if (name := seen.setdefault(class_id, result.labels[class_id])) != result.labels[
                class_id
            ]:
                raise ObjdetError(
                    f"{path} calls class {class_id} both {name} and {result.labels[class_id]}"
                )
    if not listed and seen and all(coco.LABELS[n : n + 1] == (seen[n],) for n in seen):
        listed = coco.LABELS
    names = dict(enumerate(listed or ())) | seen
    labels = [names.get(n, f"class_{n}") for n in range(max(names, default=-1) + 1)]
    key_of = name_keys(labels)
    known = set(map(key_of, labels))
    unseen = [name for name in dataset.labels if key_of(name) not in known]
    # With no name in common, these are another model's results, and they are refused as such.
    return labels if listed or (seen and len(unseen) == len(dataset.labels)) else labels + unseen
