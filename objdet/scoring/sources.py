"""From folders, patterns, files and path lists to the keys that name their rows."""

import os
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TypeAlias

from objdet.errors import ImageError, ObjdetError
from objdet.files.listing import IMAGE_SUFFIXES, OtherFile, list_images, suffix_of
from objdet.files.paths import expand_home
from objdet.files.text import read_lines
from objdet.images import source_path
from objdet.images.reading import open_image_file
from objdet.video import VIDEO_SUFFIXES, looks_like_video

StrPath: TypeAlias = str | os.PathLike[str]

LIST_SUFFIXES = (".txt", ".lst")
# Pictures that objdet cannot decode: cameras' raw files, and scientific and editors' formats.
_UNSUPPORTED_SUFFIXES = frozenset({
    ".arw", ".cr2", ".cr3", ".czi", ".dcm", ".dng", ".exr", ".fits", ".hdr", ".jxl", ".nd2", ".nef",
    ".orf", ".pdf", ".pef", ".psd", ".raf", ".rw2", ".srw", ".svs",
})  # fmt: skip
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Sources:
    """The files to score, as `keys`: paths below `root`, with forward slashes, each listed once.

    `root` is the deepest folder that holds every source. `named` are the sources that were files.
    `passed_over` has the keys of the videos and unsupported pictures that lay in a folder.
    `piped` has the bytes of sources such as /dev/stdin, which can be read only once.
    """

    root: Path
    keys: list[str]
    named: list[Path]
    passed_over: list[str]
    piped: dict[str, bytes]

    def image(self, key: str) -> Path | bytes:
        return self.piped.get(key, self.root / key)


def is_video(key: str) -> bool:
    return suffix_of(key) in VIDEO_SUFFIXES


def find_sources(source: StrPath | Iterable[StrPath]) -> Sources:
    """List every source. One that is missing or holds no image is an error."""
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not given:
        raise ObjdetError("no source was given")
    named: list[Path] = []
    folders: set[str] = set()
    paths: list[str] = []
    others: list[str] = []

    def note(other: str) -> None:
        if suffix_of(other) in _UNSUPPORTED_SUFFIXES or _holds_video(other):
            others.append(other)

    for text in map(os.fsdecode, given):
        if not text:
            raise ObjdetError("a source's name is empty")
        path = Path(_absolute(expand_home(text)))
        if path.is_dir():
            folder, found = str(path), [str(image) for image in list_images(path, note)]
        elif path.exists():
            named.append(path)
            is_list = path.suffix.lower() in LIST_SUFFIXES
            folder, found = _read_list(path) if is_list else (str(path.parent), [str(path)])
        elif "://" in text:
            raise ObjdetError(f"{text}: objdet does not fetch URLs; download the file first")
        elif _WILDCARD.search(text):
            folder, found = _match(expand_home(text), note)
        else:
            raise ObjdetError(f"{text}: no such file or folder")
        if not found:
            has_videos = any(is_video(other) for other in others if other.startswith(folder))
            advice = f'; to score its videos, give "{folder}/**/*" as the source'
            raise ObjdetError(f"{text}: no images found{advice if has_videos else ''}")
        folders.add(folder)
        paths += found

    root = _common_folder(folders)
    start = len(root.rstrip(os.sep)) + 1
    # In place, so that a million paths and their keys are never held together.
    for position, found_path in enumerate(paths):
        paths[position] = found_path[start:].replace(os.sep, "/")
    keys = dict.fromkeys(paths)
    other_keys = dict.fromkeys(other[start:].replace(os.sep, "/") for other in others)
    passed_over = [key for key in other_keys if key not in keys]
    return Sources(Path(root), list(keys), named, passed_over, _read_pipes(Path(root), named, keys))


def _read_pipes(root: Path, named: Iterable[Path], keys: Container[str]) -> dict[str, bytes]:
    piped = {}
    for path in dict.fromkeys(named):
        if source_path(path) is None and (key := path.relative_to(root).as_posix()) in keys:
            # One that cannot be opened gets its error row when it is scored.
            with suppress(ImageError), open_image_file(path) as file:
                piped[key] = file.read()
    return piped


def _holds_video(path: str) -> bool:
    return is_video(path) and looks_like_video(path)


def _absolute(path: StrPath) -> str:
    """An absolute path that keeps its links, except where `..` climbs out of one."""
    head, climb, tail = os.fspath(path).rpartition(f"..{os.sep}")
    if climb and head[-1:] in ("", os.sep):
        path = Path(head + climb).resolve() / tail
    return os.path.abspath(path)  # noqa: PTH100


def _common_folder(folders: Iterable[str]) -> str:
    try:
        return os.path.commonpath(list(folders))
    except ValueError:
        raise ObjdetError("the sources are on different drives; score each by itself") from None


def _match(pattern: Path, on_other_file: OtherFile) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and what matches. Without `**`, folders are opened."""
    fixed = list(takewhile(lambda part: not _WILDCARD.search(part), pattern.parts))
    folder, rest = Path(_absolute(Path(*fixed))), Path(*pattern.parts[len(fixed) :])
    if ".." in rest.parts or any("**" in part and part != "**" for part in rest.parts):
        raise ObjdetError(f"{pattern}: `**` must be a whole name, and `..` come before wildcards")
    if rest.name == "**":
        rest /= "*"

    def visible(part: Path) -> list[str]:
        matches = sorted(map(str, folder.glob(str(part))))
        return [match for match in matches if f"{os.sep}." not in match[len(str(folder)) :]]

    found: list[str] = []
    for match in visible(rest):
        if os.path.isdir(match):  # noqa: PTH112
            if "**" not in rest.parts:
                found += map(str, list_images(match, on_other_file)) if _opens(match) else [match]
        elif suffix_of(match) in IMAGE_SUFFIXES or _holds_video(match):
            found.append(match)
        else:
            on_other_file(match)
    # glob says nothing of a folder that it could not search. As a key, that gets an error row.
    for part in rest.parents[:-1]:
        searched = filter(os.path.isdir, visible(part))
        found += (match for match in searched if match != str(folder) and not _opens(match))
    return str(folder), found


def _opens(folder: str) -> bool:
    try:
        os.scandir(folder).close()
    except OSError:
        return False
    return True


def _read_list(path: Path) -> tuple[str, list[str]]:
    """The deepest folder that holds a list's base and all its paths, and those paths."""
    entries = list(_list_entries(path))
    base = str(_list_base(path, entries)) if entries else str(path.parent)
    # Paths stay strings here: pathlib takes several times as long over a million lines.
    paths = [_absolute(os.path.join(base, entry)) for entry in entries]  # noqa: PTH118
    return _common_folder({base, *map(os.path.dirname, paths)}), paths


def _list_entries(path: Path) -> Iterator[str]:
    for entry in read_lines(path):
        # Spreadsheets and "Copy as path" put quotes around a path.
        if len(entry) > 1 and entry[0] == entry[-1] == '"':
            entry = entry[1:-1]
        if entry:
            # Through bytes, so that accents survive where the locale is plain ASCII.
            yield os.path.expanduser(os.fsdecode(entry.encode()))  # noqa: PTH111


def _list_base(path: Path, entries: list[str]) -> Path:
    """Where a list's relative paths start: at its own folder, or at the working directory."""
    beside, here = path.parent, Path.cwd()
    for entry in entries:
        if os.path.isabs(entry):  # noqa: PTH117
            continue
        bases = [base for base in (beside, here) if os.path.exists(base / entry)]  # noqa: PTH110
        if len(bases) == 2 and not (beside / entry).samefile(here / entry):
            raise ObjdetError(
                f"{path}: {entry} is both beside the list and in the working directory; "
                "use absolute paths, or run from the list's folder"
            )
        if bases:
            return bases[0]
    if any(map(os.path.exists, entries)):
        return beside
    raise ObjdetError(f"{path}: none of the listed paths exists; the first is {entries[0][:200]!r}")
