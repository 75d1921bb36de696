"""Finding the images in a folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from objdet.errors import ImageError

# Only for choosing files in a folder: a file's content decides how it is decoded.
IMAGE_SUFFIXES = frozenset({
    ".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe",
    ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff",
    ".webp",
})  # fmt: skip

OtherFile = Callable[[str], object]


def list_images(
    folder: str | os.PathLike[str], on_other_file: OtherFile | None = None
) -> Iterator[Path]:
    """The image files under `folder`, lazily and sorted, without hidden files and folders.

    A folder below it that cannot be listed is given in place of its images. Reading it then fails
    as a broken image does, so it is reported and stops nothing else.
    """
    return _walk(Path(folder), frozenset(), on_other_file)


def suffix_of(name: str) -> str:
    """In lower case. Several times as fast as pathlib, which counts over a million names."""
    return name[name.rfind(".") :].lower()


def _walk(
    folder: Path, ancestors: frozenset[Path], on_other_file: OtherFile | None
) -> Iterator[Path]:
    try:
        real = folder.resolve()
        if real in ancestors:  # A link back up the tree.
            return
        with os.scandir(folder) as entries:
            is_folder = {e.name: _is_folder(e) for e in entries if not e.name.startswith(".")}
    except OSError as error:
        if not ancestors:
            raise ImageError(f"cannot list {folder}: {error.strerror}") from error
        yield folder
        return
    for name in sorted(is_folder):
        if is_folder[name]:
            yield from _walk(folder / name, ancestors | {real}, on_other_file)
        elif suffix_of(name) in IMAGE_SUFFIXES:
            yield folder / name
        elif on_other_file:
            on_other_file(f"{folder}{os.sep}{name}")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False
