"""`evaluate`: a model's COCO box and mask AP on annotated images."""

import os
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from pycocotools import mask as coco_mask  # type: ignore[import-untyped]

from objdet.datasets.annotations import Annotation, Dataset, Image, mask_of, read_annotations
from objdet.errors import ObjdetError
from objdet.evaluation.average_precision import AveragePrecision, average, class_curves
from objdet.evaluation.geometry import check_geometry
from objdet.files.paths import expand_home
from objdet.options import BatchOptions, class_ids
from objdet.results import Result
from objdet.scoring.progress import progress_bar
from objdet.scoring.rows import ModelSource, ready_model
from objdet.scoring.sources import StrPath


@dataclass(frozen=True)
class Evaluation:
    """AP is the mean over the categories that match a class of the model and have annotations.

    `mask` is None unless the model has masks and so has every one of those annotations.
    `unmatched_categories` are annotated but unknown to the model; `unmatched_labels` the reverse.
    `boxes_without_masks` counts the annotations that kept a model with masks from a mask AP.
    """

    images: int
    box: AveragePrecision
    mask: AveragePrecision | None
    unmatched_categories: tuple[str, ...]
    unmatched_labels: tuple[str, ...]
    boxes_without_masks: int


@dataclass
class _Found:
    """One category's detections, packed: as dictionaries they would take ten times the memory."""

    images: "array[int]" = field(default_factory=lambda: array("q"))
    boxes: "array[float]" = field(default_factory=lambda: array("f"))
    scores: "array[float]" = field(default_factory=lambda: array("f"))
    mask_scores: "array[float]" = field(default_factory=lambda: array("f"))
    masks: list[str] = field(default_factory=list)

    def box_records(self) -> list[dict[str, Any]]:
        corners = zip(*[iter(self.boxes)] * 4, strict=True)
        return [
            _record(image, score=score, bbox=[x1, y1, x2 - x1, y2 - y1], area=(x2 - x1) * (y2 - y1))
            for image, score, (x1, y1, x2, y2) in zip(
                self.images, self.scores, corners, strict=True
            )
        ]

    def mask_records(self, sizes: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
        records = []
        for image, score, counts in zip(self.images, self.mask_scores, self.masks, strict=True):
            rle: Any = {"size": list(sizes[image][::-1]), "counts": counts}
            records.append(
                _record(image, score=score, segmentation=rle, area=float(coco_mask.area(rle)))
            )
        return records


def evaluate(
    model: ModelSource,
    images: StrPath,
    annotations: StrPath,
    *,
    progress: bool = True,
    **options: Unpack[BatchOptions],
) -> Evaluation:
    """Measure `model` on the images of a COCO annotation file, which lie in the folder `images`.

    `model` is a detector, or a function that loads one once the files have passed their checks.
    The options are those of `Detector.predict_many`, but None stands for the model's published
    evaluation settings. Categories are matched with classes by name. A missing or broken image
    raises, since an AP without it would be another number.
    """
    dataset = read_annotations(expand_home(annotations))
    # Equal scores rank by image, and COCO's order of images is that of their ids.
    listed = sorted(
        dataset["images"], key=lambda image: (isinstance(image["id"], str), image["id"])
    )
    paths = _image_paths(expand_home(images), listed)
    stated = {i["id"]: (i.get("width") or 0, i.get("height") or 0) for i in listed}
    check_geometry(dataset, stated, annotations)
    detector, options = ready_model(model, options)
    detector = detector.for_evaluation()

    chosen = {
        number: detector.labels[number]
        for number in class_ids(detector.labels, options.get("classes"))
    }
    key_of = _name_keys(detector.labels)
    names, annotated = _by_category(dataset, key_of)
    matches = {
        number: key for number, label in chosen.items() if (key := key_of(label)) in annotated
    }
    truths = {key: annotated[key] for key in annotated if key in matches.values()}
    if not truths:
        raise ObjdetError(
            f"no annotated category ({_some([names[key] for key in annotated])}) has the name of "
            f"one of the model's classes ({_some(list(chosen.values()))}); pass labels to name them"
        )
    unmasked = sum(
        not any(truth.get("segmentation") or ()) for group in truths.values() for truth in group
    )
    with_masks = detector.has_masks and not unmasked

    found = {key: _Found() for key in truths}
    by_class = {number: found[key] for number, key in matches.items()}
    sizes = []
    with progress_bar(len(paths), "images", show=progress) as advance:
        for position, result in enumerate(detector.predict_many(paths, **options)):
            sizes.append(_checked_size(listed[position], result))
            _collect(result, position, by_class, with_masks=with_masks)
            advance(1)

    positions = {image["id"]: position for position, image in enumerate(listed)}
    if (measured := dict(zip(positions, sizes, strict=True))) != stated:
        check_geometry(dataset, measured, annotations)
    box_curves, mask_curves = {}, {}
    for key, group in truths.items():
        records = [
            _truth(truth, positions[truth["image_id"]], sizes, with_masks) for truth in group
        ]
        box_curves[names[key]] = class_curves("bbox", records, found[key].box_records(), sizes)
        if with_masks:
            masks = found[key].mask_records(sizes)
            mask_curves[names[key]] = class_curves("segm", records, masks, sizes)

    known = set(map(key_of, detector.labels))
    return Evaluation(
        images=len(paths),
        box=average(box_curves),
        mask=average(mask_curves) if with_masks else None,
        unmatched_categories=tuple(names[key] for key in annotated if key not in known),
        unmatched_labels=tuple(label for label in chosen.values() if key_of(label) not in names),
        boxes_without_masks=unmasked if detector.has_masks else 0,
    )


def _plain(name: str) -> str:
    """A name without what tools change: letter case, separators, and how accents are composed."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _name_keys(labels: Sequence[str]) -> Callable[[str], str]:
    """What names match by: their plain form, unless two classes share it, as "A" and "a" do."""
    spellings = Counter(map(_plain, set(labels)))
    return lambda name: name if spellings[_plain(name)] > 1 else _plain(name)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def _by_category(
    dataset: Dataset, key_of: Callable[[str], str]
) -> tuple[dict[str, str], dict[str, list[Annotation]]]:
    """By key: every category's own name, and the annotations of those with any to find."""
    names = {key_of(category["name"]): category["name"] for category in dataset["categories"]}
    keys = {category["id"]: key_of(category["name"]) for category in dataset["categories"]}
    groups = defaultdict(list)
    for annotation in dataset["annotations"]:
        groups[keys[annotation["category_id"]]].append(annotation)
    findable = (key for key in names if any(not truth.get("iscrowd") for truth in groups[key]))
    return names, {key: groups[key] for key in findable}


def _image_paths(folder: Path, listed: Sequence[Image]) -> list[Path]:
    if not folder.is_dir():
        raise ObjdetError(f"{folder}: no such folder of images")
    paths, missing = [], []
    for image in listed:
        name = image["file_name"]
        # Tools on Windows write backslashes, and macOS splits accents from their letters.
        slashed = name.replace("\\", "/")
        spellings = (name, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
        path = next(filter(os.path.isfile, (folder / spelling for spelling in spellings)), None)
        paths.append(path) if path else missing.append(name)
    if missing:
        raise ObjdetError(
            f"{len(missing)} of the {len(listed)} annotated images are not in {folder}: "
            f"{_some(missing)}"
        )
    return paths


def _checked_size(image: Image, result: Result) -> tuple[int, int]:
    size = (result.width, result.height)
    stated = (image.get("width") or size[0], image.get("height") or size[1])
    if stated != size:
        cause = "ignoring its EXIF orientation" if stated == size[::-1] else "at another size"
        raise ObjdetError(
            f"{image['file_name']} is {size[0]} x {size[1]} when upright, but the annotations say "
            f"{stated[0]} x {stated[1]}: it was labelled {cause}"
        )
    return size


def _collect(result: Result, image: int, by_class: dict[int, _Found], *, with_masks: bool) -> None:
    for detection in result:
        if (found := by_class.get(detection.class_id)) is None:
            continue
        found.images.append(image)
        found.boxes.extend(detection.box)
        found.scores.append(detection.score)
        if with_masks and detection.mask is not None:
            found.masks.append(detection.mask.to_rle()["counts"])
            mask_score = detection.mask_score
            found.mask_scores.append(detection.score if mask_score is None else mask_score)


def _record(image: int, **fields: Any) -> dict[str, Any]:
    return {"image_id": image, "iscrowd": 0, **fields}


def _truth(
    annotation: Annotation, image: int, sizes: Sequence[tuple[int, int]], with_masks: bool
) -> dict[str, Any]:
    box = list(annotation["bbox"])
    record = _record(image, bbox=box, iscrowd=int(annotation.get("iscrowd") or 0))
    record["area"] = max(0.0, annotation.get("area") or box[2] * box[3])
    if with_masks:
        record["segmentation"] = mask_of(annotation, *sizes[image])
    return record
