"""Where objdet keeps downloads and converted models."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """`OBJDET_CACHE`, or else `objdet` in the user's cache folder. It may not exist yet."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("OBJDET_CACHE") or user_cache / "objdet").expanduser()
