"""Any picture as the model sees it: upright, H x W x 3, RGB, uint8."""

import io
import os
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from objdet.errors import ImageError, ObjdetError, import_extra

if TYPE_CHECKING:
    from torch import Tensor

Pixels: TypeAlias = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Frame:
    """One upright frame of a video; `time` is in seconds from the first frame."""

    index: int
    time: float
    pixels: Pixels = field(repr=False)


ImageSource: TypeAlias = Union[
    str, os.PathLike[str], bytes, bytearray, memoryview, IO[bytes], Image.Image, NDArray[Any],
    "Tensor", Frame,
]  # fmt: skip

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRIP_PIXELS = 1 << 19
_CHANNEL_COUNTS = (1, 3, 4)
_FLOAT_SLACK = 1 / 512  # Rounding may leave a float just outside 0 to 1.


def read_image(source: ImageSource) -> Pixels:
    """The upright, C-contiguous, H x W x 3 uint8 RGB pixels of `source`.

    The array may be read-only, and may be the caller's own memory.
    """
    if isinstance(source, Frame):
        return source.pixels
    if isinstance(source, np.ndarray):
        return _from_array(source)
    # Whoever holds a tensor has imported torch already.
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.Tensor):
        return _from_tensor(source)
    path = source_path(source)
    try:
        if path is None:
            return _from_object(source)
        with Path(path).open("rb") as file:
            return _from_file(file)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types for a broken file.
        raise ImageError(f"cannot read {path or 'the image'}: {_cause(error, path)}") from error


def source_path(source: object) -> str | None:
    """The path, if `source` is one."""
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else None


def _cause(error: Exception, path: str | None) -> str:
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
        return _from_pillow(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_file(io.BytesIO(source))
    if not hasattr(source, "read"):
        raise ImageError(
            "expected a path, bytes, a binary file, a PIL image, an array or a tensor, "
            f"not {type(source).__name__}"
        )
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        raise ImageError("the file must be open, in binary mode ('rb')")
    return _from_file(source)


def _from_file(file: IO[bytes]) -> Pixels:
    if not (hasattr(file, "seekable") and file.seekable()):
        file = io.BytesIO(file.read())
    try:
        image: Image.Image = Image.open(file)
    except UnidentifiedImageError:
        image = _open_heif(file)
    if image.format == "EPS":  # Pillow would hand the file to Ghostscript to run.
        raise ImageError("PostScript is not supported; convert it to PNG")
    return _from_pillow(image)


def _open_heif(file: IO[bytes]) -> Image.Image:
    """Open a HEIC file without registering its plugin, which would change Pillow for everyone."""
    if file.seek(0, os.SEEK_END) == 0:
        raise ImageError("the file is empty")
    unknown = "it is damaged or not an image"
    heif = import_extra("pillow_heif", "heif", f"{unknown}, unless it is HEIC, which")
    file.seek(0)
    try:
        image: Image.Image = heif.HeifImageFile(file)
    except SyntaxError as error:
        raise ImageError(unknown) from error
    # Image.open's own check of the pixel limit, for which Pillow has no public name.
    Image._decompression_bomb_check(image.size)
    return image


def _from_pillow(image: Image.Image) -> Pixels:
    if 0 in image.size:
        raise ImageError("it has no pixels")
    image.load()  # Before the orientation is read: loading a TIFF applies and removes it.
    orientation = 1
    with suppress(SyntaxError, ValueError, struct.error):  # Viewers ignore broken EXIF too.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_from_deep_grey(image))

    # Strips stay in the processor's cache: several times faster, and no copy of the whole.
    width, height = image.size
    is_sideways, is_reversed = orientation in (5, 6, 7, 8), orientation in (3, 4, 6, 7)
    pixels = np.empty((width, height, 3) if is_sideways else (height, width, 3), np.uint8)
    step = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, step):
        bottom = min(top + step, height)
        strip = _to_rgb(image.crop((0, top, width, bottom)))
        if orientation in _TO_UPRIGHT:
            strip = strip.transpose(_TO_UPRIGHT[orientation])
        place = slice(height - bottom, height - top) if is_reversed else slice(top, bottom)
        pixels[np.s_[:, place] if is_sideways else place] = np.asarray(strip)
    return pixels


def _from_deep_grey(image: Image.Image) -> Pixels:
    """16-bit, 32-bit and float grey, which Pillow's conversion would clip to white."""
    values = np.asarray(image)
    # Pillow holds some 16-bit files (PGM, signed TIFF) as 32-bit integers.
    if image.mode == "I" and values.min() >= 0 and 255 < values.max() <= 65535:
        values = values.astype(np.uint16)
    pixels = _from_array(values)
    if "transparency" in image.info:
        pixels = np.where((values == image.info["transparency"])[..., None], np.uint8(255), pixels)
    return pixels


def _to_rgb(image: Image.Image) -> Image.Image:
    """With any transparency laid over white."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _from_tensor(tensor: Any) -> Pixels:
    tensor = tensor.detach().cpu()
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if array.ndim == 3 and array.shape[0] in _CHANNEL_COUNTS:
        if array.shape[2] in _CHANNEL_COUNTS and array.shape[1:] != (1, 1):
            raise ImageError(
                f"a tensor of shape {array.shape} is ambiguous: its channels could be first or "
                "last; pass a NumPy array of height x width x channels"
            )
        array = array.transpose(1, 2, 0)
    return _from_array(array)


def _from_array(array: NDArray[Any]) -> Pixels:
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS or array.size == 0:
        raise ImageError(f"an array of shape {array.shape} is not an image: {_shape_hint(array)}")
    array = _to_uint8(np.asarray(array))
    if array.shape[2] == 4:
        return _from_pillow(Image.fromarray(array))
    if array.shape[2] == 3 and array.strides[1:] == (3, 1):
        return np.ascontiguousarray(array)
    # Plane by plane is several times faster than a strided copy of three bytes at a time.
    pixels = np.empty((*array.shape[:2], 3), np.uint8)
    for channel in range(3):
        pixels[..., channel] = array[..., channel % array.shape[2]]
    return pixels


def _shape_hint(array: NDArray[Any]) -> str:
    if array.size == 0:
        return "it has no pixels"
    if array.ndim == 4:
        return "pass a batch to predict_many"
    if array.ndim == 3 and array.shape[0] in _CHANNEL_COUNTS:
        return "its channels seem to come first; pass array.transpose(1, 2, 0)"
    return "expected height x width, or height x width x 1, 3 or 4 channels"


def _to_uint8(array: NDArray[Any]) -> Pixels:
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.bool_:
        return np.where(array, np.uint8(255), np.uint8(0))
    if array.dtype.kind == "u" and array.itemsize == 2:
        # 12-bit cameras save grey pictures in 16-bit files without scaling them.
        white = 4095 if array.shape[2] == 1 and array.max() <= 4095 else 65535
    elif array.dtype.kind == "f":
        white, low, high = 1, array.min(), array.max()
        if not (low >= -_FLOAT_SLACK and high <= 1 + _FLOAT_SLACK):
            raise ImageError(
                f"a float image must range from 0 to 1, but this one ranges from {low:.4g} to "
                f"{high:.4g}; scale it, or convert it to uint8"
            )
    else:
        raise ImageError(
            f"the range of an image of {array.dtype} is ambiguous; convert it to uint8, uint16 "
            "or floats from 0 to 1"
        )
    scaled: NDArray[np.float32] = np.multiply(array, 255 / white, dtype=np.float32)
    return np.rint(scaled, out=scaled).astype(np.uint8)
