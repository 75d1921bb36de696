"""Pascal VOC: an XML file for each image, as VOC, labelImg, CVAT and others write them."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from objdet.datasets.checks import image_size
from objdet.datasets.folder import Folder, all_found, loose, shared_ending, slashed, some
from objdet.datasets.records import Annotation, Dataset, make_sample
from objdet.datasets.splits import Readers, by_split_folder, split_folder, standard_name
from objdet.errors import ObjdetError
from objdet.files.listing import IMAGE_SUFFIXES, suffix_of
from objdet.files.text import read_lines, read_xml

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Page(NamedTuple):
    """What one XML file says. Its annotations' class ids wait until all `names` are known."""

    file_name: str
    size: tuple[int, int]
    names: list[str]
    annotations: list[Annotation]


def has_labels(folder: Folder) -> bool:
    return any(read_xml(file).tag == "annotation" for file in folder.files(".xml"))


def readers(labels: Folder, images: Folder, *, open_images: bool) -> Readers:
    reader = _Reader(labels, images, open_images)
    if lists := _image_sets(labels):
        return {name: partial(reader.read_listed, file) for name, file in lists.items()}
    groups = by_split_folder(labels.files(".xml"), labels.root)
    return {name: partial(reader.read_folder, files) for name, files in groups.items()}


def _image_sets(labels: Folder) -> dict[str, Path]:
    files = [file for file in labels.files(".txt") if file.parts[-3:-1] == ("ImageSets", "Main")]
    if len(homes := {str(file.parents[2]) for file in files}) > 1:
        raise ObjdetError(f"{labels.root} holds several datasets; name one: {some(sorted(homes))}")
    files = files or [
        file
        for file in labels.files(".txt")
        if standard_name(file.stem) and file.parent in (labels.root, labels.root / "ImageSets")
    ]
    lists = {file.stem: file for file in files}
    # Beside train.txt, cat_train.txt says which of its images show a cat.
    return {
        name: file
        for name, file in lists.items()
        if not any(name.endswith(f"_{other}") for other in lists)
    }


class _Reader:
    def __init__(self, labels: Folder, images: Folder, open_images: bool) -> None:
        self._labels, self._images, self._open_images = labels, images, open_images

    def read_listed(self, image_set: Path) -> Dataset:
        by_stem = defaultdict(list)
        for file in self._pages:
            by_stem[loose(file.stem)].append(file)
        files = []
        for line in read_lines(image_set):
            name = slashed(line)
            if suffix_of(name) in (*IMAGE_SUFFIXES, ".xml") and loose(name) not in by_stem:
                name = name.rpartition(".")[0]
            parts = f"{name}.xml".split("/")
            if not (namesakes := by_stem.get(loose(name.rpartition("/")[2]))):
                raise ObjdetError(f"{image_set} lists {line}, which has no XML file")
            files.append(
                _best(line, {file: shared_ending(parts, file.parts) for file in namesakes})
            )
        return self._dataset(list(dict.fromkeys(files)), with_unlabelled=False)

    def read_folder(self, files: Sequence[Path]) -> Dataset:
        return self._dataset([file for file in files if file in self._pages], with_unlabelled=True)

    @cached_property
    def _pages(self) -> dict[Path, _Page]:
        """Those of every split, so that all splits number the classes alike."""
        roots = ((file, read_xml(file)) for file in self._labels.files(".xml"))
        return {file: _page(root, file) for file, root in roots if root.tag == "annotation"}

    def _dataset(self, files: Sequence[Path], *, with_unlabelled: bool) -> Dataset:
        labels = tuple(sorted({name for page in self._pages.values() for name in page.names}))
        class_of = {name: class_id for class_id, name in enumerate(labels)}
        found = [self._image_of(file) for file in files]
        names = [self._pages[file].file_name or file.stem for file in files]
        owners: dict[Path, Path] = {}
        samples = []
        for file, image in zip(files, all_found(names, found, self._images.root), strict=True):
            if owners.setdefault(image, file) != file:
                raise ObjdetError(f"{owners[image]} and {file} both describe {image}")
            page = self._pages[file]
            size = image_size(image, page.size, open_image=self._open_images)
            annotations = [
                annotation._replace(class_id=class_of[name])
                for name, annotation in zip(page.names, page.annotations, strict=True)
            ]
            samples.append(make_sample(image, size, annotations))

        # labelImg and Label Studio write no file for an image without objects.
        folders = {image.parent for image in owners} if with_unlabelled else set()
        unlabelled = [i for i in self._images.images if i.parent in folders and i not in owners]
        if unlabelled:
            described = set(map(self._image_of, self._pages))
            unlabelled = [image for image in unlabelled if image not in described]
        samples += [make_sample(i, image_size(i, (0, 0), open_image=True), []) for i in unlabelled]
        samples.sort(key=lambda sample: str(sample.path))
        return Dataset(
            self._labels.root,
            "Pascal VOC",
            labels,
            tuple(samples),
            unlabelled_images=len(unlabelled),
        )

    def _image_of(self, file: Path) -> Path | None:
        """The image named as `file` is, or else as it says: renaming leaves that stale."""
        page, by_stem = self._pages[file], self._images_by_stem
        split = standard_name(split_folder(file, self._labels.root))
        stated = Path(page.file_name)

        def likelihood(image: Path) -> tuple[int, int, bool]:
            return (
                shared_ending(image.parts[:-1], file.parts[:-1]),
                len(os.path.commonpath([image, file])),
                loose(image.name) == loose(stated.name),
            )

        candidates = {
            image: likelihood(image)
            for image in by_stem.get(loose(file.stem)) or by_stem.get(loose(stated.stem)) or []
            if not split or standard_name(split_folder(image, self._images.root)) in (split, None)
        }
        if candidates:
            return _best(file, candidates)
        if all(page.size) and not self._open_images:
            return file.with_suffix(stated.suffix or ".jpg")
        return None

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        by_stem = defaultdict(list)
        for image in self._images.images:
            if image.parent.name not in ("SegmentationClass", "SegmentationObject"):
                by_stem[loose(image.stem)].append(image)
        return by_stem


def _best(subject: object, ranks: dict[Path, int] | dict[Path, tuple[int, int, bool]]) -> Path:
    first, *others = sorted(ranks, key=ranks.__getitem__, reverse=True)
    if others and ranks[others[0]] == ranks[first]:
        raise ObjdetError(f"{subject} could stand for {first} or for {others[0]}; rename one")
    return first


def _page(root: Element, file: Path) -> _Page:
    def number(parent: Element, tag: str, default: str = "") -> float:
        text = (parent.findtext(tag) or "").strip() or default
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
        raise ObjdetError(f"{file}: <{tag}> must be a number such as 12.5, not {text!r}")

    first_pixel, far_edge = _origin(root)
    names, annotations = [], []
    for item in root.findall("object"):
        if not (name := (item.findtext("name") or "").strip()):
            raise ObjdetError(f"{file}: an object has no name")
        x1, y1, x2, y2 = (number(item, f"bndbox/{corner}") for corner in _CORNERS)
        x1, x2 = sorted((x1 - first_pixel, x2 - far_edge))
        y1, y2 = sorted((y1 - first_pixel, y2 - far_edge))
        polygons = [
            [number(polygon, point.tag) - first_pixel for point in polygon]
            for polygon in item.findall("polygon")
            if len(polygon) >= 6 and polygon[0].tag == "x1"
        ]
        names.append(name)
        annotations.append(
            Annotation(
                0,
                (x1, y1, x2, y2),
                polygons or None,
                is_difficult=(item.findtext("difficult") or "").strip().lower() in ("1", "true"),
            )
        )
    width, height = (round(number(root, f"size/{side}", "0")) for side in ("width", "height"))
    file_name = slashed((root.findtext("filename") or "").strip())
    return _Page(file_name, (width, height), names, annotations)


def _origin(root: Element) -> tuple[int, int]:
    """What the file's writer added to the minima of its boxes, and to their maxima.

    VOC itself and supervision give the first and last pixel, counted from 1. Roboflow adds 1 to
    both edges. labelImg, CVAT and Label Studio write the edges as they are.
    """
    database = (root.findtext("source/database") or "").lower()
    if "roboflow" in database:
        return (1, 0) if root.findtext("folder") == "VOC" else (1, 1)
    return (1, 0) if database.startswith("the voc20") else (0, 0)
