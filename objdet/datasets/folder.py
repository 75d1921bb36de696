"""The files of a dataset, and finding those that its labels name as on another machine."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from objdet.datasets.splits import standard_name
from objdet.errors import ObjdetError
from objdet.files.listing import IMAGE_SUFFIXES, list_images, suffix_of


class Folder:
    """Everything under `root`, listed once and only when needed."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def _files(self) -> tuple[list[Path], list[str]]:
        others: list[str] = []
        images = list(list_images(self.root, others.append))
        if unlisted := [path for path in images if suffix_of(path.name) not in IMAGE_SUFFIXES]:
            raise ObjdetError(f"cannot list the folder {unlisted[0]}")
        return images, others

    @property
    def images(self) -> list[Path]:
        return self._files[0]

    def files(self, *suffixes: str) -> list[Path]:
        """Those that are not images, the least deep first."""
        names = [name for name in self._files[1] if suffix_of(name) in suffixes]
        return [Path(name) for name in sorted(names, key=lambda name: name.count(os.sep))]

    def locate(self, names: Sequence[str], beside: Path, split: str) -> list[Path | None]:
        """The image that each name stands for, in a file of `split` in the folder `beside`.

        Names with the same prefix lie in one folder. So when an image is missing, its namesake in
        another folder is not taken for it.
        """
        groups = defaultdict(list)
        for position, name in enumerate(names):
            prefix, _, file = slashed(name).rpartition("/")
            groups[prefix].append((position, file))
        paths: list[Path | None] = [None] * len(names)
        for prefix, group in groups.items():
            files = [file for _, file in group]
            as_written = (_in_folder(top / prefix, files) for top in (self.root, beside))
            found = min(as_written, key=lambda paths: paths.count(None))
            if not any(found) and (folder := self._likeliest_folder(prefix, files, split)):
                found = _in_folder(folder, files)
            for (position, _), path in zip(group, found, strict=True):
                paths[position] = path
        owners: dict[Path, str] = {}
        for name, path in zip(names, paths, strict=True):
            if path and slashed(other := owners.setdefault(path, name)) != slashed(name):
                raise ObjdetError(f"{other} and {name} cannot both be {path}; is one missing?")
        return paths

    def _likeliest_folder(self, prefix: str, files: Sequence[str], split: str) -> Path | None:
        held = Counter(
            folder for file in files for folder in self._folders_by_file.get(loose(file), ())
        )
        standard = standard_name(split) or split

        def likelihood(folder: Path) -> tuple[int, bool, int]:
            below = folder.parts[len(self.root.parts) :]
            is_splits = standard in (standard_name(part) or part for part in below)
            return shared_ending(prefix.split("/"), folder.parts), is_splits, held[folder]

        ranked = sorted(held, key=likelihood, reverse=True)
        if len(ranked) > 1 and likelihood(ranked[0]) == likelihood(ranked[1]):
            raise ObjdetError(
                f"{files[0]} could be in {ranked[0]} or in {ranked[1]}; give the folder of images "
                "first, and then the labels"
            )
        return ranked[0] if ranked else None

    @cached_property
    def _folders_by_file(self) -> dict[str, set[Path]]:
        folders = defaultdict(set)
        for image in self.images:
            folders[loose(image.name)].add(image.parent)
        return folders


def slashed(name: str) -> str:
    """A path with forward slashes, from Windows' form or Label Studio's address of a local file."""
    _, is_address, path = name.partition("/local-files/?d=")
    return (unquote(path) if is_address else name).replace("\\", "/")


def loose(name: str) -> str:
    """A name as Windows and macOS compare it: in any letter case, however accents are composed."""
    return unicodedata.normalize("NFC", name).casefold()


def shared_ending(first: Sequence[str], second: Sequence[str]) -> int:
    """How many of their last parts two paths share."""
    pairs = list(zip(reversed(first), reversed(second), strict=False))
    return next((n for n, (a, b) in enumerate(pairs) if loose(a) != loose(b)), len(pairs))


def all_found(names: Sequence[str], paths: Sequence[Path | None], folder: Path) -> list[Path]:
    if missing := [name for name, path in zip(names, paths, strict=True) if path is None]:
        raise ObjdetError(
            f"{len(missing)} of the {len(names)} annotated images are not in {folder}: "
            f"{some(missing)}"
        )
    return [path for path in paths if path]


def some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (", ..." if len(listed) > 5 else "")


def _in_folder(folder: Path, files: Sequence[str]) -> list[Path | None]:
    try:
        with os.scandir(folder) as entries:
            present = {entry.name for entry in entries}
    except (OSError, ValueError):
        return [None] * len(files)
    by_loose_name = {} if present.issuperset(files) else {loose(name): name for name in present}
    names = (file if file in present else by_loose_name.get(loose(file)) for file in files)
    return [folder / name if name else None for name in names]
