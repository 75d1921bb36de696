"""Checking that a file is what was asked for, and not an error page or a part of it."""

import hashlib
import json
from pathlib import Path

from objdet.errors import CheckpointError
from objdet.files.formats import file_format
from objdet.zoo.manifest import Checksum


def file_digest(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest()


def check_kind(path: Path, shown_as: str) -> None:
    """Refuse a settings file that is not JSON, or weights that start wrongly. This is quick."""
    if path.suffix != ".json":
        file_format(path, shown_as)
        return
    try:
        json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{shown_as} is not JSON ({error})") from error


def verify(path: Path, name: str, checksum: Checksum | None) -> None:
    """Check all of a download. `name` is the file's name on the server."""
    shown_as = f"what the server sent as {name}"
    check_kind(path, shown_as)
    if checksum:
        digest = file_digest(path, checksum.algorithm)[: len(checksum.digest)]
        if digest != checksum.digest:
            raise CheckpointError(
                f"the {checksum.algorithm} checksum is {digest}, not {checksum.digest}"
            )
    elif name.endswith(".safetensors"):
        from safetensors import SafetensorError, safe_open

        try:
            safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise CheckpointError(f"{shown_as} is damaged or cut short") from error
