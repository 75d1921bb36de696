"""Every way of passing an image, and why one could not be read."""

import io
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from objdet.errors import ImageError, ObjdetError
from objdet.images.decoding import decode_file, decode_opened
from objdet.images.pixels import Frame, Pixels, from_array, from_tensor

if TYPE_CHECKING:
    from torch import Tensor

ImageSource: TypeAlias = Union[
    str, os.PathLike[str], bytes, bytearray, memoryview, IO[bytes], Image.Image, NDArray[Any],
    "Tensor", Frame,
]  # fmt: skip

# How a shell names a pipe that it has set up. Its writer is running, so reading it will end.
_INHERITED = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/\d+")
_TOO_BIG = "it is too large for the memory that is free"


def read_image(source: ImageSource) -> Pixels:
    """The upright, C-contiguous, H x W x 3 uint8 RGB pixels of `source`.

    The array may be read-only, and may be the caller's own memory.
    """
    if isinstance(source, Frame):
        return source.pixels
    try:
        if isinstance(source, np.ndarray):
            return from_array(source)
        # Whoever holds a tensor has imported torch already.
        if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor):
            return from_tensor(source)
    except MemoryError as error:
        raise ImageError(f"cannot read the image: {_TOO_BIG}") from error
    if isinstance(source, str | os.PathLike):
        with open_image_file(source) as file:
            return decode_file(file)
    with _explaining_errors(None):
        return _from_object(source)


def source_path(source: object) -> str | None:
    """The path at which `source` can be read again, if it has one."""
    path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
    return None if path and _INHERITED.fullmatch(path) else path


@contextmanager
def open_image_file(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """The open file. Any failure inside the block becomes an `ImageError` that names it."""
    name = os.fsdecode(path)
    with _explaining_errors(name):
        mode = Path(name).stat().st_mode
        if stat.S_ISFIFO(mode):
            if not _INHERITED.fullmatch(name):
                raise ImageError("it is a named pipe, which may never end; send it to /dev/stdin")
        elif not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise ImageError("it is a device or a socket, not a file")
        with Path(name).open("rb") as file:
            yield file


@contextmanager
def _explaining_errors(path: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Decoders raise many types for a broken file.
        raise ImageError(f"cannot read {path or 'the image'}: {_cause(error, path)}") from error


def _cause(error: Exception, path: str | None) -> str:
    if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
        return _TOO_BIG
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it is too large; raise PIL.Image.MAX_IMAGE_PIXELS to allow it ({error})"
    if isinstance(error, OSError) and error.strerror:
        is_url = path is not None and "://" in path
        return "objdet does not fetch URLs; download it first" if is_url else error.strerror.lower()
    text = " ".join(str(error).split())
    if isinstance(error, ObjdetError):
        return text
    return f"the file is cut short or damaged ({text})"


def _from_object(source: Any) -> Pixels:
    if isinstance(source, Image.Image):
        return decode_opened(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return decode_file(io.BytesIO(source))
    if not hasattr(source, "read"):
        raise ImageError(
            "expected a path, bytes, a binary file, a PIL image, an array or a tensor, "
            f"not {type(source).__name__}"
        )
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        raise ImageError("the file must be open, in binary mode ('rb')")
    return decode_file(source)
