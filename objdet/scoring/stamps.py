"""Telling whether a source file is still the one that was scored."""

import os
from pathlib import Path
from typing import TypeAlias

from objdet.scoring.files import quick_digest

# The time of the last change in nanoseconds, the size, and a digest of the first bytes.
Stamp: TypeAlias = tuple[int, int, str]

# An edit to one of these may leave its size and its first bytes as they were.
_UNCOMPRESSED = (".bmp", ".dib", ".pbm", ".pgm", ".pnm", ".ppm", ".tga", ".tif", ".tiff")


def take_stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
        return status.st_mtime_ns, status.st_size, quick_digest(path).hex()[:16]
    except OSError:
        return None


def has_changed(path: str, stamp: Stamp) -> bool:
    """A copy has another time but has not changed, so a folder can move to another machine."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return False
    if (status.st_mtime_ns, status.st_size) == (stamp[0], stamp[1]):
        return False
    now = take_stamp(Path(path))
    return path.lower().endswith(_UNCOMPRESSED) or (now is not None and now[2] != stamp[2])
