"""What `load`'s arguments stand for: a zoo entry, a path, or a config."""

import json
import os
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from objdet.checkpoints.configs.files import Config, plain_settings
from objdet.errors import ObjdetError
from objdet.files.paths import expand_home
from objdet.zoo.manifest import ModelEntry, find_model, list_models

PathName = str | PathLike[str]
ConfigSource = PathName | Mapping[str, Any]


def as_config(value: ConfigSource) -> Config:
    """A path, or settings: a dict, its JSON text, or "defaults" for none."""
    if isinstance(value, Mapping):
        try:
            return dict(plain_settings(value))
        except RecursionError as error:
            raise ObjdetError("config refers to itself") from error
    if not isinstance(value, str | PathLike):
        raise ObjdetError(
            f'config must be a path, a dict or "defaults", not {type(value).__name__}'
        )
    if str(value) == "defaults":
        return {}
    if isinstance(value, str) and re.match(r"\s*\{.*\}\s*$", value, re.DOTALL):
        try:
            return dict(json.loads(value))
        except (ValueError, RecursionError) as error:
            raise ObjdetError(f"config is not valid JSON: {error}") from error
    return as_path(value, "config")


def as_path(value: object, argument: str) -> Path:
    if not isinstance(value, str | PathLike) or "\0" in str(value):
        raise ObjdetError(f"{argument} must be a path, not {type(value).__name__}")
    if "://" in str(value):
        raise ObjdetError(f"{value} is a URL, which objdet never fetches; pass a file's path")
    return expand_home(value)


def zoo_entry(model: PathName) -> ModelEntry | None:
    """The entry for a zoo name, which wins over a file of that name, or None for a path."""
    if not isinstance(model, str):
        return None
    path = Path(model)
    if path.suffix or path.name != model:
        return None
    is_file = os.path.exists(path) and all(entry.name != model for entry in list_models())  # noqa: PTH110
    return None if is_file else find_model(model)
