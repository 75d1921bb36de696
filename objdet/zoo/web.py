"""Downloading one file from a web server."""

import sys
import time
from pathlib import Path

from objdet.files.atomic import remove_partials, replacing
from objdet.zoo.failures import TRANSIENT_STATUSES, http_status
from objdet.zoo.manifest import Checksum
from objdet.zoo.verification import verify

# Seconds to connect, and to wait for more bytes. A blocked host fails soon; a slow one may go on.
TIMEOUTS = (10.0, 60.0)
# Seconds before each further try: enough to outlast a blip, and little for a user to wait.
RETRY_DELAYS = (1.0, 3.0)


def download_file(url: str, path: Path, checksum: Checksum | None) -> None:
    """`path` appears whole and verified, or not at all. Processes share one download."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        if not path.is_file():
            remove_partials(path)
            with replacing(path) as partial:
                _download_with_retries(url, partial)
                verify(partial, path.name, checksum)


def _download_with_retries(url: str, target: Path) -> None:
    import requests

    if sys.stderr:
        print(f"Downloading {url}", file=sys.stderr)
    for delay in RETRY_DELAYS:
        try:
            return _download(url, target)
        except requests.RequestException as error:
            if http_status(error) not in (None, *TRANSIENT_STATUSES):
                raise
        time.sleep(delay)
    return _download(url, target)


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
