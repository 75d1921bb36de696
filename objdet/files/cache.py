"""Where objdet keeps downloads and converted models."""

import os
import tempfile
from pathlib import Path

from objdet.errors import ObjdetError
from objdet.files.paths import expand_home


def cache_dir() -> Path:
    """`OBJDET_CACHE`, or else `objdet` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("OBJDET_CACHE"):
        return expand_home(chosen)
    try:
        return expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "objdet"
    except ObjdetError:
        return _temporary_cache()


def _temporary_cache() -> Path:
    """For a user with no home, as in a container that runs under an arbitrary id."""
    advice = "this user has no home folder, so set OBJDET_CACHE to a folder for objdet's cache"
    user = os.getuid() if hasattr(os, "getuid") else 0  # Windows reports 0 for every owner.
    try:
        folder = Path(tempfile.gettempdir(), f"objdet-{user}")
        folder.mkdir(mode=0o700, exist_ok=True)
        owner = folder.lstat().st_uid
    except OSError as error:
        raise ObjdetError(f"{advice} ({error})") from error
    # Anyone could have made the folder first, and put other weights in it.
    if owner != user:
        raise ObjdetError(f"{advice} ({folder} is another user's)")
    return folder
