"""Files that hold several pictures: a TIFF's pages and an animation's frames."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from PIL import Image, ImageSequence, UnidentifiedImageError

from objdet.errors import ImageError
from objdet.images import tiff
from objdet.images.decoding import decode_file, is_tiff
from objdet.images.pixels import Frame, from_pillow
from objdet.images.reading import open_image_file
from objdet.options import whole_number

_PAGED_SUFFIXES = frozenset({".apng", ".gif", ".tif", ".tiff", ".webp"})
_ANIMATED_FORMATS = ("AVIF", "GIF", "PNG", "WEBP")  # An MPO's further pictures are previews.


def count_pages(path: str | os.PathLike[str]) -> int:
    """How many pictures `read_pages` would give, without decoding any; 1 if that is unknown.

    It is cheap enough for every file of a folder, as only a few suffixes are opened.
    """
    if Path(path).suffix.lower() not in _PAGED_SUFFIXES:
        return 1
    try:
        with open_image_file(path) as file:
            if is_tiff(file):
                return max(1, sum(1 for _ in tiff.pages(file)))
            return getattr(_animation(file), "n_frames", 1)
    except ImageError:
        return 1


def read_pages(path: str | os.PathLike[str], *, stride: int = 1) -> Iterator[Frame]:
    """Every `stride`-th page of a TIFF or frame of an animation. Any other image is one page."""
    return _pages(path, whole_number("stride", stride))


def _pages(path: str | os.PathLike[str], stride: int) -> Iterator[Frame]:
    with open_image_file(path) as file:
        if file.seekable() and is_tiff(file):
            pages = chain([tiff.first_page(file)], islice(tiff.pages(file), 1, None))
            for index, page in islice(enumerate(pages), 0, None, stride):
                yield Frame(index, 0.0, tiff.read_page(page, file))
            tiff.check_last_page(file)
        elif file.seekable() and (animation := _animation(file)):
            milliseconds = 0
            for index, image in enumerate(ImageSequence.Iterator(animation)):
                image.load()  # WebP gives a frame's duration only then.
                if index % stride == 0:
                    yield Frame(index, milliseconds / 1000, from_pillow(image))
                milliseconds += image.info.get("duration", 0)
        else:
            yield Frame(0, 0.0, decode_file(file))


def _animation(file: IO[bytes]) -> Image.Image | None:
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        return None
    is_animated = image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)
    return image if is_animated else None
