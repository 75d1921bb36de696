"""A folder with a file for each image, in which only objdet's own files are ever replaced."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from uuid import uuid4

from objdet.errors import ObjdetError
from objdet.files.atomic import replacing
from objdet.images import source_path
from objdet.scoring.files import UNCOMPRESSED, append, quick_digest, whole_digest

LEDGER = ".objdet-files-v1"


class Mirror:
    """A hidden ledger has a line of three digests for each file that was written here.

    They say that the file is ours, which source it is about, and what it was made from. All three
    depend on the file's name and content, so an edit or a stranger's file matches none.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.realpath(folder))
        if self.folder.exists() and not self.folder.is_dir():
            raise ObjdetError(f"{folder} is not a folder")
        self._has_written = False

    def has(self, name: str) -> bool:
        return os.path.lexists(f"{self.folder}/{name}")

    def wrote(self, name: str) -> bool:
        return self._lists(name, b"")

    def is_about(self, name: str, source: Path) -> bool:
        return self._lists(name, self._way_to(source))

    def is_made_from(self, name: str, content: bytes) -> bool:
        return self._lists(name, content)

    @contextmanager
    def writing(self, name: str, source: Path, content: bytes) -> Iterator[Path]:
        """A path to write to, which then takes the place of `name`."""
        self._check_in_place()
        target = self.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        # Hidden, short whatever the name, and with the suffix from which a writer takes the format.
        draft_name = f".objdet-{uuid4().hex}{target.suffix}"
        with replacing(target, draft_name=draft_name, sync=False) as draft:
            yield draft
            # Noted before the rename, so that a kill never leaves a file that looks foreign. The
            # line break comes first, to end a line that a full disk tore.
            identity = next(_identities(name, draft))
            facts = (b"", self._way_to(source), content)
            line = b" ".join(_digest(identity, fact) for fact in facts)
            append(self.folder / LEDGER, b"\n" + line)
            self._has_written = True

    def _check_in_place(self) -> None:
        """A folder that was made anew would lack the files written so far."""
        if self._has_written and not (self.folder / LEDGER).exists():
            reason = "it was moved or deleted during the run"
            raise FileNotFoundError(errno.ENOENT, reason, str(self.folder))

    @cached_property
    def _ledger(self) -> set[bytes]:
        path = self.folder / LEDGER
        return set(path.read_bytes().split()) if path.exists() else set()

    def _lists(self, name: str, fact: bytes) -> bool:
        path = self.folder / name
        if not (self._ledger and path.is_file()):
            return False
        return any(_digest(identity, fact) in self._ledger for identity in _identities(name, path))

    def _way_to(self, source: Path) -> bytes:
        """Relative where possible, so that photos and their drawings can move together."""
        if source_path(source) is None:
            return b"a pipe"  # Its path differs from one shell or process to the next.
        source = source.parent.resolve() / source.name
        same_drive = source.drive == self.folder.drive
        return os.fsencode(os.path.relpath(source, self.folder) if same_drive else source)


def _identities(name: str, path: Path) -> Iterator[bytes]:
    """What may stand for a file in the ledger. New lines use the first; 0.1.0 used the last."""
    ending = os.fsencode(name) + b"\0"
    if name.lower().endswith(UNCOMPRESSED):
        yield whole_digest(path) + ending
    yield quick_digest(path) + ending


def _digest(identity: bytes, fact: bytes) -> bytes:
    # 80 bits rule out a chance match, and keep the ledger of a million files small.
    return hashlib.sha256(identity + fact).hexdigest()[:20].encode()
