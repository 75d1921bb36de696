"""Files of a repository on the Hugging Face Hub, kept in the Hub's own cache."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from os.path import getmtime
from pathlib import Path

from objdet.errors import CheckpointError
from objdet.files.cache import cache_dir
from objdet.zoo.failures import http_status
from objdet.zoo.manifest import Checksum
from objdet.zoo.verification import check_kind, file_digest, verify

_hub_settings = threading.RLock()


@dataclass(frozen=True)
class Repository:
    """What to take from one commit: all of `settings`, and the first of `weights` that it has.

    The cache keeps each commit's files in a folder, a snapshot. `checksum` is the weights'.
    """

    name: str
    revision: str = "main"
    settings: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    checksum: Checksum | None = None

    def cached(self, *, any_revision: bool) -> Path | None:
        """A whole snapshot: the revision's own, or else the newest that fits the checksum."""
        # The layout is documented, and the Hub's own look-up would import its whole HTTP stack.
        with suppress(OSError):
            own = self._own_snapshot()
            if self._is_whole(own):
                return own
            if any_revision:
                newest_first = sorted(own.parent.iterdir(), key=getmtime, reverse=True)
                return next(filter(self._is_whole, newest_first), None)
        return None

    def download(self) -> Path:
        """The revision's snapshot, with every file verified."""
        snapshot, revision = None, self.revision
        with _without_telemetry():
            for name in self.settings:
                snapshot = self._download_file(name, revision, None).parent
                revision = snapshot.name  # The commit, which keeps the files in step.
            for name in self.weights:
                try:
                    return self._download_file(name, revision, self.checksum).parent
                except Exception as error:
                    if http_status(error) != 404 or name == self.weights[-1]:
                        raise
        assert snapshot is not None
        return snapshot

    def _own_snapshot(self) -> Path:
        folder = _hub_cache() / f"models--{self.name.replace('/', '--')}"
        ref = folder / "refs" / self.revision
        commit = ref.read_text(encoding="utf-8").strip() if ref.is_file() else self.revision
        return folder / "snapshots" / commit

    def _is_whole(self, snapshot: Path) -> bool:
        if not all(_is_sound(snapshot / name) for name in self.settings):
            return False
        for path in (snapshot / name for name in self.weights):
            if path.is_file():
                return _is_sound(path) and self._fits_checksum(path)
        return not self.weights

    def _fits_checksum(self, path: Path) -> bool:
        if self.checksum is None:
            return True
        if (stated := _stated_checksum(path)) and stated.algorithm == self.checksum.algorithm:
            return stated.digest.startswith(self.checksum.digest)
        if path.parent.name == self.revision:
            return True
        return file_digest(path, self.checksum.algorithm).startswith(self.checksum.digest)

    def _download_file(self, name: str, revision: str, checksum: Checksum | None) -> Path:
        from huggingface_hub import hf_hub_download

        download = partial(
            hf_hub_download, self.name, name, revision=revision, cache_dir=_hub_cache()
        )
        was_cached = any(self._own_snapshot().parent.glob(f"*/{name}"))
        path = Path(download())
        try:
            return _verified(path, checksum)
        except CheckpointError:
            # The library hands back whatever lies in its cache, even an error page.
            if not was_cached:
                raise
        return _verified(Path(download()), checksum)


def _hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    # The library leaves the `~` in place for a user with no home.
    return cache_dir() / "hub" if str(HF_HUB_CACHE).startswith("~") else Path(HF_HUB_CACHE)


def _stated_checksum(path: Path) -> Checksum | None:
    """A large file links to a blob, which is named by the SHA-256 that the Hub gave for it."""
    blob = path.readlink().name if path.is_symlink() else ""
    return Checksum(algorithm="sha256", digest=blob) if re.fullmatch("[0-9a-f]{64}", blob) else None


def _is_sound(path: Path) -> bool:
    try:
        check_kind(path, path.name)
    except (CheckpointError, OSError):
        return False
    return True


def _verified(path: Path, checksum: Checksum | None) -> Path:
    """A file that fails is deleted, with the blob that it links to."""
    try:
        verify(path, path.name, checksum or _stated_checksum(path))
    except CheckpointError as error:
        if not isinstance(error.__cause__, OSError):  # An unreadable file may be a good one.
            path.resolve().unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        raise
    return path


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """Stop huggingface-hub from reporting on this process, then put its setting back.

    The library has no such option per call.
    """
    from huggingface_hub import constants

    with _hub_settings:
        before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = before
