"""Fetching published weights, once. Importing this module does not import torch.

Later releases must keep finding files at `cache_path`.
"""

import hashlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from objdet.cache import cache_dir
from objdet.checkpoints.atomic import remove_partials, replacing
from objdet.checkpoints.formats import file_format
from objdet.errors import CheckpointError, DownloadError, first_line
from objdet.manifest import HubFile, ModelEntry

TIMEOUTS = (10.0, 60.0)  # Seconds to connect, and to wait for more bytes.
RETRY_DELAYS = (1.0, 3.0)
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_hub_settings = threading.RLock()


def cache_path(entry: ModelEntry) -> Path:
    """Where objdet's own cache holds an entry's file, downloaded or put there by hand."""
    return cache_dir() / "weights" / entry.name / entry.source.filename


def cached(entry: ModelEntry) -> Path | None:
    """The entry's file if it is on disk. This neither uses the network nor reads the file."""
    path = cache_path(entry)
    if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises in an unreadable folder)
        return path
    return _in_hub_cache(entry, entry.source) if isinstance(entry.source, HubFile) else None


def fetch(entry: ModelEntry) -> Path:
    """The entry's file, downloaded and verified unless it is cached."""
    if path := cached(entry):
        return path
    try:
        if isinstance(entry.source, HubFile):
            return _fetch_from_hub(entry, entry.source)
        return _fetch_from_web(entry)
    except (CheckpointError, DownloadError, OSError) as error:
        raise DownloadError(
            f"could not download {entry.name} from {entry.source.url} ({error}). Fetch the file "
            f'by hand and pass it: objdet.load("{entry.name}", weights="{entry.source.filename}"), '
            "or --weights on the command line"
        ) from error


def file_digest(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest()


@contextmanager
def hub_without_telemetry() -> Iterator[None]:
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


def _verify(path: Path, entry: ModelEntry) -> None:
    file_format(path, "what the server sent")
    if checksum := entry.checksum:
        digest = file_digest(path, checksum.algorithm)[: len(checksum.digest)]
        if digest != checksum.digest:
            raise DownloadError(
                f"the {checksum.algorithm} checksum is {digest}, not {checksum.digest}"
            )


def _in_hub_cache(entry: ModelEntry, source: HubFile) -> Path | None:
    # The layout is documented, and the Hub's own look-up would import its whole HTTP stack.
    from huggingface_hub.constants import HF_HUB_CACHE

    repo = Path(HF_HUB_CACHE, f"models--{source.repo.replace('/', '--')}")
    ref = repo / "refs" / source.revision
    try:
        commit = ref.read_text(encoding="utf-8").strip() if ref.is_file() else source.revision
        path = repo / "snapshots" / commit / source.filename
        if not path.is_file():
            return None
        blob = path.readlink().name if path.is_symlink() else ""
    except OSError:
        return None
    # A large file's blob is named by its SHA-256, which exposes another revision at no cost.
    checksum = entry.checksum
    if checksum and checksum.algorithm == "sha256" and re.fullmatch("[0-9a-f]{64}", blob):
        return path if blob.startswith(checksum.digest) else None
    return path


def _fetch_from_hub(entry: ModelEntry, source: HubFile) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        with hub_without_telemetry():
            path = Path(hf_hub_download(source.repo, source.filename, revision=source.revision))
    except Exception as error:  # Its errors come from several HTTP libraries, with no common base.
        raise DownloadError(first_line(error.__cause__ or error)) from error
    try:
        _verify(path, entry)
    except (CheckpointError, DownloadError):
        if cached(entry):
            path.resolve().unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        raise
    return path


def _fetch_from_web(entry: ModelEntry) -> Path:
    from filelock import FileLock

    path = cache_path(entry)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        if not path.is_file():
            remove_partials(path)
            with replacing(path) as partial:
                _download_with_retries(entry, partial)
                _verify(partial, entry)
    return path


def _download_with_retries(entry: ModelEntry, target: Path) -> None:
    import requests

    if sys.stderr:
        print(f"Downloading {entry.name} from {entry.source.url}", file=sys.stderr)
    for delay in (*RETRY_DELAYS, None):
        try:
            return _download(entry.source.url, target)
        except requests.RequestException as error:
            transient = error.response is None or error.response.status_code in _TRANSIENT_STATUSES
            if delay is None or not transient:
                raise DownloadError(_cause(error)) from error
            time.sleep(delay)
    return None


def _download(url: str, target: Path) -> None:
    import requests
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True)
    progress = Progress(
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
        console=console,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    with requests.get(url, stream=True, timeout=TIMEOUTS) as response:
        response.raise_for_status()
        length = response.headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() else None
        task = progress.add_task("", total=size)
        with progress, target.open("wb") as file:
            for chunk in response.iter_content(1 << 20):
                file.write(chunk)
                progress.advance(task, len(chunk))
        # urllib3 checks this itself only from version 2.
        if size is not None and response.raw.tell() < size:
            raise requests.exceptions.ChunkedEncodingError


def _cause(error: OSError) -> str:
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code} {error.response.reason}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection was cut before the end of the file"
    root: BaseException = error
    while deeper := root.__cause__ or root.__context__:
        root = deeper
    return f"the connection failed: {root}"
