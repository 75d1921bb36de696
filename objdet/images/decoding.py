"""An image file's bytes to pixels, through the decoder that reads that kind in full."""

import io
import os
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from objdet.errors import ImageError, import_extra
from objdet.images import jpeg, tiff
from objdet.images.pixels import Pixels, check_pixel_limit, from_pillow, from_samples


def decode_file(file: IO[bytes]) -> Pixels:
    if not (hasattr(file, "seekable") and file.seekable()):
        file = io.BytesIO(file.read())
    if is_tiff(file):
        return tiff.read_page(tiff.first_page(file), file)
    try:
        image: Image.Image = Image.open(file)
    except UnidentifiedImageError:
        image = _open_heif(file)
    if image.format == "EPS":  # Pillow would hand the file to Ghostscript to run.
        raise ImageError("PostScript is not supported; convert it to PNG")
    pixels = jpeg.read_ordinary(image, file)
    pixels = decode_opened(image) if pixels is None else pixels
    is_suspect = image.format == "JPEG" and jpeg.has_grey_corner(pixels)
    if is_suspect and not ImageFile.LOAD_TRUNCATED_IMAGES and jpeg.was_closed_early(_whole(file)):
        raise ValueError("its pixels end early")
    return pixels


def decode_opened(image: Image.Image) -> Pixels:
    """A PIL image. Until Pillow has loaded it, its file is there for a better decoder."""
    file = getattr(image, "fp", None)
    if file is None or not getattr(image, "tile", None):
        return from_pillow(image)
    if image.format == "TIFF" and tiff.is_scientific(page := tiff.directories(file)[image.tell()]):
        return tiff.read_scientific(page)
    if (samples := _deep_colour(image, file)) is not None:
        return from_samples(samples, image)
    try:
        return from_pillow(image)
    except OSError:
        if image.format == "JPEG" and (pixels := jpeg.read_unterminated(_whole(file))) is not None:
            return pixels
        raise


def is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) in tiff.TIFF_SIGNATURES


def _deep_colour(image: Any, file: IO[bytes]) -> NDArray[Any] | None:
    """The samples of a colour file of over 8 bits, of which Pillow would keep the top 8."""
    if image.mode not in ("RGB", "RGBA", "LA") or image.tell():
        return None
    tile = image.tile[0]
    if image.format == "PPM" and tile.codec_name == "ppm" and tile.args[-1] == 65535:
        shape = (image.height, image.width, 3)
        return np.frombuffer(_whole(file), ">u2", np.prod(shape), tile.offset).reshape(shape)
    if image.format == "PNG" and ";16" in tile.args:
        import imagecodecs

        return np.asarray(imagecodecs.png_decode(_whole(file)))
    if image.format == "JPEG2000" and _jpeg2000_bits(data := _whole(file)) > 8:
        import imagecodecs

        return np.asarray(imagecodecs.jpeg2k_decode(data))
    return None


def _jpeg2000_bits(data: bytes) -> int:
    """The first component's depth, from the header that opens the codestream."""
    return (data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1


def _whole(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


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
    check_pixel_limit(image.size)
    return image
