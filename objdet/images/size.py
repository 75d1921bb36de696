"""An image's upright size, from its header where that tells it."""

import os
from contextlib import suppress

from PIL import Image, UnidentifiedImageError

from objdet.images.pixels import exif_orientation
from objdet.images.reading import open_image_file, read_image

_PLAIN_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")
_SIDEWAYS = (5, 6, 7, 8)


def upright_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """The width and height of what `read_image` gives."""
    with open_image_file(path) as file, suppress(UnidentifiedImageError):
        image = Image.open(file, formats=_PLAIN_FORMATS)
        # A PNG is decoded for this, as its EXIF may follow its pixels.
        return image.size[::-1] if exif_orientation(image) in _SIDEWAYS else image.size
    height, width = read_image(path).shape[:2]
    return width, height
