"""Telling a checkpoint's container from its first bytes."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from objdet.errors import CheckpointError

FileFormat = Literal["zip", "pickle", "safetensors"]

_IMPOSTORS = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]": "is an HTML or XML page, not the weights",
    rb"\x1f\x8b": "is a gzip archive; unpack it first",
    rb"\x89HDF": "is an HDF5 (Keras) file, which objdet does not run",
    rb"\x08[\x03-\x0f]\x12": "is an ONNX model, which objdet writes but does not read",
    rb"\0\0\0\0[\x01\x02]\0\0\0": "is a Darknet .weights file, which fits no network of objdet's",
}
# Protocols 2 and up announce themselves; 0 and 1 open a dict or an OrderedDict.
_PICKLE = rb"\x80[\x02-\x05]|\(dp|\}q|c(collections|copy_?reg)\n"


def file_format(path: Path, shown_as: str | None = None) -> FileFormat:
    """The container of a checkpoint, or an error that says what the file is instead."""
    subject = shown_as or path
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except IsADirectoryError as error:
        raise CheckpointError(
            f'{subject} is a folder; pass a checkpoint in it, or "hf:{subject}" for a model that '
            "transformers saved"
        ) from error
    except OSError as error:
        raise CheckpointError(f"cannot read {subject}: {error.strerror or error}") from error
    if head.startswith(b"PK\x03\x04"):
        with suppress(zipfile.BadZipFile):
            if zipfile.is_zipfile(path):
                return "zip"
        raise CheckpointError(f"{subject} is cut short: the end of the archive is missing")
    # The header's length comes first, and is far below 2 ** 32.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if re.match(_PICKLE, head):
        return "pickle"
    cause = next(
        (cause for pattern, cause in _IMPOSTORS.items() if re.match(pattern, head)),
        "is not a checkpoint: objdet reads PyTorch archives, pickles and safetensors",
    )
    raise CheckpointError(f"{subject} {cause}")
