"""Finding the images in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from objdet.errors import ImageError

# Only for choosing files in a folder: a file's content decides how it is decoded.
IMAGE_SUFFIXES = frozenset({
    ".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe",
    ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff",
    ".webp",
})  # fmt: skip


def list_images(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """The image files under `folder`, lazily and sorted, without hidden files and folders."""
    return _walk(Path(folder), ancestors=frozenset())


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    try:
        real = folder.resolve()
        if real in ancestors:  # A link back up the tree.
            return
        with os.scandir(folder) as entries:
            is_folder = {e.name: _is_folder(e) for e in entries if not e.name.startswith(".")}
    except OSError as error:
        raise ImageError(f"cannot list {folder}: {error.strerror}") from error
    for name in sorted(is_folder):
        if is_folder[name]:
            yield from _walk(folder / name, ancestors | {real})
        elif name[name.rfind(".") :].lower() in IMAGE_SUFFIXES:
            yield folder / name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False
