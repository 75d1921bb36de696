"""Decoded pictures (Pillow's, arrays and tensors) as upright 8-bit RGB."""

import struct
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from objdet.errors import ImageError
from objdet.images.depth import scale_alpha, scale_to_uint8
from objdet.images.profiles import transform_to_srgb

Pixels: TypeAlias = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Frame:
    """One upright frame of a video, or a page; `time` is in seconds from the first frame."""

    index: int
    time: float
    pixels: Pixels = field(repr=False)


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


def check_pixel_limit(size: tuple[int, int]) -> None:
    """Image.open's own check, for which Pillow has no public name."""
    Image._decompression_bomb_check(size)


def from_pillow(image: Image.Image) -> Pixels:
    if 0 in image.size:
        raise ImageError("it has no pixels")
    image.load()  # Before the orientation is read: loading a TIFF applies and removes it.
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these to white.
        return from_samples(np.asarray(image)[..., None], image)
    return upright_rgb(image, exif_orientation(image), image.info.get("icc_profile"))


def from_samples(samples: NDArray[Any], image: Image.Image) -> Pixels:
    """`image`, from its deep samples: H x W x grey or RGB, and perhaps alpha."""
    colour_count = 1 if samples.shape[2] < 3 else 3
    colours = samples[..., :colour_count]
    alpha = samples[..., colour_count] if samples.shape[2] > colour_count else None
    if alpha is None and "transparency" in image.info:
        alpha = (colours != image.info["transparency"]).any(axis=2)
    shallow = to_pillow(scale_to_uint8(colours), alpha)
    return upright_rgb(shallow, exif_orientation(image), image.info.get("icc_profile"))


def to_pillow(colours: Pixels, alpha: NDArray[Any] | None) -> Image.Image:
    """H x W x 1 or 3 `colours`, with an `alpha` of any depth."""
    image = Image.fromarray(colours[..., 0] if colours.shape[2] == 1 else colours)
    if alpha is not None:
        image.putalpha(Image.fromarray(scale_alpha(alpha)))
    return image


def exif_orientation(image: Image.Image) -> int:
    with suppress(SyntaxError, ValueError, struct.error):  # Viewers ignore broken EXIF too.
        orientation: int = image.getexif().get(ExifTags.Base.Orientation, 1)
        return orientation
    return 1


def upright_rgb(image: Image.Image, orientation: int = 1, profile: object = None) -> Pixels:
    to_srgb = None
    if isinstance(profile, bytes) and image.mode in ("RGB", "RGBA", "CMYK"):
        to_srgb = transform_to_srgb(profile, image.mode.removesuffix("A"))

    # Strips stay in the processor's cache: several times faster, and no copy of the whole.
    width, height = image.size
    is_sideways, is_reversed = orientation in (5, 6, 7, 8), orientation in (3, 4, 6, 7)
    pixels = np.empty((width, height, 3) if is_sideways else (height, width, 3), np.uint8)
    step = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, step):
        bottom = min(top + step, height)
        strip = image.crop((0, top, width, bottom))
        if not (to_srgb and strip.mode == "CMYK"):
            strip = _to_rgb(strip)
        if to_srgb:
            strip = to_srgb.apply(strip)
        if orientation in _TO_UPRIGHT:
            strip = strip.transpose(_TO_UPRIGHT[orientation])
        place = slice(height - bottom, height - top) if is_reversed else slice(top, bottom)
        pixels[np.s_[:, place] if is_sideways else place] = np.asarray(strip)
    return pixels


def _to_rgb(image: Image.Image) -> Image.Image:
    """With any transparency laid over white."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def from_tensor(tensor: Any) -> Pixels:
    tensor = tensor.detach().cpu()
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if array.ndim == 3 and array.shape[0] in _CHANNEL_COUNTS:
        if array.shape[2] in _CHANNEL_COUNTS and array.shape[1:] != (1, 1):
            raise ImageError(
                f"a tensor of shape {array.shape} is ambiguous: its channels could be first or "
                "last; pass a NumPy array of height x width x channels"
            )
        array = array.transpose(1, 2, 0)
    return from_array(array)


def from_array(array: NDArray[Any]) -> Pixels:
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS or array.size == 0:
        raise ImageError(f"an array of shape {array.shape} is not an image: {_shape_hint(array)}")
    array = _to_uint8(np.asarray(array))
    if array.shape[2] == 4:
        return upright_rgb(Image.fromarray(array))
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
        colours = scale_to_uint8(array[..., :3])
        return np.dstack([colours, scale_alpha(array[..., 3])]) if array.shape[2] == 4 else colours
    if array.dtype.kind != "f":
        raise ImageError(
            f"the range of an image of {array.dtype} is ambiguous; convert it to uint8, uint16 "
            "or floats from 0 to 1"
        )
    low, high = array.min(), array.max()
    if not (low >= -_FLOAT_SLACK and high <= 1 + _FLOAT_SLACK):
        raise ImageError(
            f"a float image must range from 0 to 1, but this one ranges from {low:.4g} to "
            f"{high:.4g}; scale it, or convert it to uint8"
        )
    scaled: NDArray[np.float32] = np.multiply(array, 255, dtype=np.float32)
    return np.rint(scaled, out=scaled).astype(np.uint8)
