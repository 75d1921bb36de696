"""Finding and reading a config's file."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from objdet.errors import CheckpointError
from objdet.files.text import read_json, read_text

# In bytes. Far above any real config's size, and it bounds the time that parsing takes.
LARGEST_CONFIG = 1_000_000

# A file's path, or the settings themselves.
Config: TypeAlias = Path | dict[Any, Any]


def read_config(path: Path) -> str:
    """A config's text. Anything too large to be one is refused before a parser sees it."""
    check_config_size(path)
    return read_text(path)


def check_config_size(path: Path) -> None:
    if os.path.isfile(path) and path.stat().st_size > LARGEST_CONFIG:  # noqa: PTH113
        raise CheckpointError(f"{path} is too large to be a config")


def files_beside(checkpoint: Path, suffixes: tuple[str, ...], content: bytes) -> list[Path]:
    """The config-sized files in a checkpoint's folder in which the pattern `content` occurs."""
    found = []
    for path in sorted(checkpoint.parent.glob("*")):
        if path.suffix.lower() not in suffixes or path.name.startswith(".") or path == checkpoint:
            continue
        with suppress(OSError):
            is_small = path.is_file() and path.stat().st_size <= LARGEST_CONFIG
            if is_small and re.search(content, path.read_bytes()):
                found.append(path)
    return found


def plain_settings(value: Any) -> Any:
    """A dict from a user's program as JSON would hold it."""
    if isinstance(value, Mapping):
        return {key: plain_settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_settings(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def read_json_settings(config: Config | None, example: str) -> dict[Any, Any]:
    """What a user wrote down for an origin that keeps its settings in code, if anything."""
    if not isinstance(config, Path):
        return config or {}
    if config.suffix.lower() != ".json":
        raise CheckpointError(
            f"its settings live in Python code, which objdet never runs; config= takes {example}"
        )
    check_config_size(config)
    if not isinstance(settings := read_json(config), dict):
        raise CheckpointError(f"{config} is not a group of settings")
    return settings
