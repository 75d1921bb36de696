"""Writing a file so that readers see all of it or none."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from objdet.errors import ObjdetError


@contextmanager
def replacing(path: Path, *, draft_name: str | None = None, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block ends without an error.

    Without `sync` it is quicker, and safe against a kill but not a power cut.
    """
    partial = path.with_name(draft_name or f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        yield partial
        if sync:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, data: bytes, verb: str) -> None:
    """Write a file that the user named, and its folders. A failure reads "cannot `verb` to"."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(data)
    except OSError as error:
        raise ObjdetError(f"cannot {verb} to {path}: {error.strerror or error}") from error


def remove_partials(path: Path) -> None:
    """Delete what killed writers of `path` left behind. No other writer may be at work."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        partial.unlink(missing_ok=True)
