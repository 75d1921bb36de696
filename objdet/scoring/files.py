"""Small file operations that the outputs share."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from objdet.errors import ObjdetError

# An edit to one of these may leave its size and its first bytes as they were.
UNCOMPRESSED = (".bmp", ".dib", ".pbm", ".pgm", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".txt")

# In a compressed file, nearly any edit changes the size or this much of the start.
_HEAD_BYTES = 1 << 16


def quick_digest(path: Path) -> bytes:
    """Of a file's size and first bytes: reading a million whole files would take too long."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return hashlib.sha256(b"%d\0%b" % (size, file.read(_HEAD_BYTES))).digest()


def whole_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)


def check_not_input(output: Path, inputs: Iterable[str | Path]) -> None:
    """Refuse an output that is one of the files being read, under any of its names."""
    if output.exists() and any(map(output.samefile, filter(os.path.exists, inputs))):
        raise ObjdetError(f"{output} is also an input; choose another output")
