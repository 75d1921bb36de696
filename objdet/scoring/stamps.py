"""Telling whether a source file is still the one that was scored."""

import json
import os
import stat
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from objdet.scoring.files import UNCOMPRESSED, append, quick_digest

_CHUNK_BYTES = 1 << 20


class Stamp(NamedTuple):
    """Times are in nanoseconds. `inode_changed` shows a swap of files of equal time and size.

    In a stamp from objdet 0.1.0 it is None, and `digest` is of the file's first bytes alone.
    """

    modified: int
    size: int
    digest: str
    inode_changed: int | None = None


def take_stamp(path: Path) -> Stamp | None:
    """None for what is not a readable file: a pipe must not even be opened."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return None
        checksum = 0
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                checksum = zlib.crc32(chunk, checksum)
    except OSError:
        return None
    return Stamp(status.st_mtime_ns, status.st_size, f"{checksum:08x}", status.st_ctime_ns)


class Stamps:
    """A file with a line for each stamp taken. A source's last line counts."""

    def __init__(self, path: Path, root: Path) -> None:
        self.path, self._root = path, root

    def add(self, stamps: Iterable[tuple[str, Stamp]]) -> None:
        # Each starts with its line break, to end a line that a full disk tore.
        lines = (f"\n{json.dumps([key, *stamp])}" for key, stamp in stamps)
        append(self.path, "".join(lines).encode())

    def changed(self) -> set[str]:
        """The keys of the files whose content is not as stamped. A copy has not changed."""
        changed, copied = set(), []
        for key, before in self._touched().items():
            if (now := take_stamp(self._root / key)) is None:
                continue
            if _has_same_content(self._root / key, before, now):
                copied.append((key, now))
            else:
                changed.add(key)
        if copied:
            self.add(copied)  # So that the next run need not read them again.
        return changed

    def _touched(self) -> dict[str, Stamp]:
        """The stamps whose files now have other times or sizes."""
        touched: dict[str, Stamp] = {}
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError, OSError):
                    key, *fields = json.loads(line)
                    stamp = Stamp(*fields)
                    touched.pop(key, None)
                    status = os.stat(f"{self._root}/{key}")  # noqa: PTH116
                    is_same_inode = stamp.inode_changed in (None, status.st_ctime_ns)
                    if (status.st_mtime_ns, status.st_size) != stamp[:2] or not is_same_inode:
                        touched[key] = stamp
        return touched


def _has_same_content(path: Path, before: Stamp, now: Stamp) -> bool:
    if before.inode_changed is not None:
        return (before.size, before.digest) == (now.size, now.digest)
    return (
        path.suffix.lower() not in UNCOMPRESSED and quick_digest(path).hex()[:16] == before.digest
    )
