"""YOLO: a text file of boxes or polygons for each image, with a data.yaml or a list of classes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from objdet.datasets.checks import image_size
from objdet.datasets.folder import Folder, all_found, loose, slashed
from objdet.datasets.records import Annotation, Dataset, enclosing_box, make_sample
from objdet.datasets.splits import Readers, by_split_folder, standard_name
from objdet.errors import ObjdetError
from objdet.files.paths import expand_home
from objdet.files.text import read_lines, read_yaml
from objdet.labels import read_labels

_CLASS_LISTS = (".names", ".labels")  # And classes.txt.
_NOT_LABELS = ("classes.txt", "readme.txt", "readme.dataset.txt", "readme.roboflow.txt")
# Shapes overhang their images a little. Far beyond that, the numbers are pixels or percentages.
_LOWEST, _HIGHEST = -0.5, 1.5


def find_config(folder: Folder) -> Path | None:
    """The least deep YAML file that names classes and images."""
    files = folder.files(".yaml", ".yml")
    files = [file for file in files if file.stem == "data"] or files
    configs = [file for file in files if _is_config(read_yaml(file))]
    if len(configs) > 1 and len(configs[0].parts) == len(configs[1].parts):
        raise ObjdetError(f"{folder.root} holds both {configs[0]} and {configs[1]}; name one")
    return configs[0] if configs else None


def _is_config(content: Any) -> bool:
    return isinstance(content, dict) and "names" in content


def class_lists(folder: Folder) -> list[Path]:
    texts = [file for file in folder.files(".txt") if file.name.lower() == "classes.txt"]
    return folder.files(*_CLASS_LISTS) or texts


def config_readers(path: Path, images: Folder | None) -> Readers:
    """The splits of a data.yaml. Its `download` script is never run."""
    if not _is_config(config := read_yaml(path)):
        raise ObjdetError(f"{path} is not a YOLO dataset file: it has no names")
    home = Folder(path.parent)
    reader = _Reader(path, _names(config, path), has_keypoints="kpt_shape" in config)
    entries = {
        key: value if isinstance(value, list) else [value]
        for key, value in config.items()
        if standard_name(key) and value not in ("", "null", "~", [])
    }
    if images or not entries:  # supervision, for one, writes only the names.
        return _folder_readers(reader, home, images or home)

    def find(entry: object) -> Path | None:
        places = (os.path.normpath(place) for place in _places(str(entry), config, path.parent))
        return next(map(Path, filter(os.path.exists, places)), None)

    def read_split(name: str) -> Dataset:
        found, roots = [], [home.root]
        for entry in entries[name]:
            if not (place := find(entry)):
                raise ObjdetError(f"{path}: the images of {name}, {entry}, are not there")
            found += Folder(place).images if place.is_dir() else _listed(place, home, name)
            roots.append(place)
        return reader.read(found, home.root, roots)

    # Roboflow lists all three splits, even those that it did not export.
    present = [name for name in entries if any(map(find, entries[name]))]
    names = present if present and "roboflow" in config else entries
    return {name: partial(read_split, name) for name in names}


def folder_readers(labels: Folder, images: Folder) -> Readers:
    """The splits of labels that come with a list of classes."""
    lists = {file: read_labels(file) for file in class_lists(labels)}
    # labelImg writes a list into each folder, of the classes that it knows by then.
    longest = max(lists, key=lambda file: len(lists[file]))
    for file, names in lists.items():
        if names != lists[longest][: len(names)]:
            raise ObjdetError(f"{longest} and {file} number the classes differently")
    return _folder_readers(_Reader(labels.root, dict(enumerate(lists[longest]))), labels, images)


def _folder_readers(reader: "_Reader", labels: Folder, images: Folder) -> Readers:
    def read_found(paths: Sequence[Path]) -> Dataset:
        # A folder without any label file, such as one of plots, is no part of the dataset.
        folders = _label_files_by_folder(paths, labels.root, [images.root])
        labelled = [path for path in paths if folders[path.parent]]
        return reader.read(labelled or paths, labels.root, [images.root])

    def read_listed(file: Path) -> Dataset:
        return reader.read(_listed(file, images, file.stem), labels.root, [images.root])

    lists = [f for f in labels.files(".txt") if f.parent == labels.root and standard_name(f.stem)]
    if lists:
        return {file.stem: partial(read_listed, file) for file in lists}
    groups = by_split_folder(images.images, images.root) or {"": []}
    return {name: partial(read_found, paths) for name, paths in groups.items()}


def _names(config: Mapping[str, Any], path: Path) -> dict[int, str]:
    names = config["names"]
    if isinstance(names, str) and os.path.isfile(file := path.parent / names):  # noqa: PTH113
        names = list(read_labels(file))
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not (
        isinstance(names, dict)
        and names
        and all(key.isdecimal() and isinstance(name, str) and name for key, name in names.items())
    ):
        raise ObjdetError(f"{path}: names must be a list of class names, or map numbers to them")
    if (count := config.get("nc")) and count != str(len(names)):
        raise ObjdetError(f"{path}: nc is {count}, but there are {len(names)} names")
    return {int(key): names[key] for key in sorted(names, key=int)}


def _places(entry: str, config: Mapping[str, Any], home: Path) -> Iterator[Path]:
    """Where a split may be, the likeliest first. Its path may be that of another machine."""
    entry, base = slashed(entry), slashed(str(config.get("path", "")))
    if not base and re.fullmatch(r"\.\./(train|valid|test)/images/?", entry):
        yield home / entry.removeprefix("../")  # Roboflow's lie beside the file, not above it.
    yield home / expand_home(base) / expand_home(entry)
    parts = [part for part in f"{base}/{entry}".split("/") if part not in ("", "..")]
    for start, part in enumerate(parts):
        yield home.joinpath(*parts[start:])
        if standard_name(part):  # Without it, this would be another split's folder, or them all.
            return


def _listed(file: Path, images: Folder, split: str) -> list[Path]:
    names = list(read_lines(file))
    return all_found(names, images.locate(names, file.parent, split), images.root)


@dataclass(frozen=True)
class _Reader:
    path: Path
    names: Mapping[int, str]
    has_keypoints: bool = False

    def read(self, images: Sequence[Path], home: Path, roots: Sequence[Path]) -> Dataset:
        """The labels are in or under `home`, and the images mostly under `roots`."""
        if not (paths := sorted(set(images), key=str)):
            raise ObjdetError(f"{self.path}: no images were found for these labels")
        folders = _label_files_by_folder(paths, home, roots)
        class_of = {number: class_id for class_id, number in enumerate(self.names)}
        owners: dict[Path, Path] = {}
        samples = []
        for path in paths:
            size = image_size(path, (0, 0), open_image=True)
            annotations = []
            if file := folders[path.parent].get(loose(path.stem)):
                if owners.setdefault(file, path) != path:
                    raise ObjdetError(f"{file} could describe {owners[file]} or {path}; rename one")
                annotations = [self._parse(line, size, class_of, file) for line in read_lines(file)]
            samples.append(make_sample(path, size, annotations))
        if not owners:
            raise ObjdetError(
                f"{self.path}: none of the {len(paths)} images has a label file, such as "
                f"{paths[0].stem}.txt beside {paths[0]}, or in a folder labels beside images"
            )
        return Dataset(
            self.path,
            "YOLO",
            tuple(self.names.values()),
            tuple(samples),
            unlabelled_images=len(paths) - len(owners),
            unused_label_files=len(_unused(folders)),
        )

    def _parse(
        self, line: str, size: tuple[int, int], class_of: Mapping[int, int], file: Path
    ) -> Annotation:
        def refusal(problem: str) -> ObjdetError:
            return ObjdetError(f"{file}: the line {line[:60]!r} {problem}")

        try:
            number, *values = map(float, line.split())
        except ValueError:
            raise refusal("is not numbers such as 0.5, with spaces between them") from None
        if number not in class_of:
            raise refusal(f"has a class that {self.path} does not name")
        has_track_id = len(values) == 5 and values[4].is_integer()  # As CVAT may add.
        if self.has_keypoints or has_track_id:
            values = values[:4]
        if len(values) < 4 or len(values) % 2:
            raise refusal("is not a class and then a box (x, y, width, height) or a polygon")
        if not all(_LOWEST <= value <= _HIGHEST for value in values):
            raise refusal("is not in fractions of the image, from 0 to 1")

        is_box = len(values) == 4
        if is_box:
            x, y, width, height = values
            values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        # Rounding undoes that of the file, which would tip an overlap of exactly one half.
        points = [round(value * size[axis % 2], 2) for axis, value in enumerate(values)]
        if is_box:
            return Annotation(class_of[int(number)], points)
        return Annotation(class_of[int(number)], enclosing_box([points]), [points])


def _label_files_by_folder(
    images: Sequence[Path], home: Path, roots: Sequence[Path]
) -> dict[Path, dict[str, Path]]:
    stems = defaultdict(set)
    for image in images:
        stems[image.parent].add(loose(image.stem))
    return {
        folder: _label_files(_label_folders(folder, home, roots), stems[folder]) for folder in stems
    }


def _label_folders(folder: Path, home: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Where the labels of the images in `folder` may be, the likeliest first."""
    below = [folder.relative_to(root) for root in roots if folder.is_relative_to(root)]
    mirrors = [top / part for top in (home / "labels", home) for part in below]
    if not folder.is_relative_to(home):
        yield from mirrors
    if named := [n for n, part in enumerate(folder.parts) if part.lower() == "images"]:
        yield Path(*folder.parts[: named[-1]], "labels", *folder.parts[named[-1] + 1 :])
    yield from (folder, folder / "labels", folder.parent / "labels", *mirrors)


def _label_files(places: Iterator[Path], stems: Set[str]) -> dict[str, Path]:
    """By stem, the text files of the first place that has one for any of these images."""
    for place in places:
        files = {
            loose(file.stem): file
            for file in place.glob("[!.]*.[tT][xX][tT]")
            if file.name.lower() not in _NOT_LABELS
        }
        if not stems.isdisjoint(files):
            return files
    return {}


def _unused(folders: Mapping[Path, Mapping[str, Path]]) -> set[Path]:
    """The label files that are of no image in the folders, whichever split it is in."""
    files: set[Path] = set()
    used: set[Path] = set()
    for folder, by_stem in folders.items():
        files.update(by_stem.values())
        stems = {loose(path.stem) for path in folder.iterdir() if path.suffix.lower() != ".txt"}
        used.update(file for stem, file in by_stem.items() if stem in stems or standard_name(stem))
    return files - used
