"""TIFFs: their pages, and the layouts of science and mapping, which Pillow misreads."""

import logging
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from objdet.errors import ImageError
from objdet.images.depth import scale_alpha, scale_to_uint8
from objdet.images.pixels import Pixels, check_pixel_limit, from_pillow, to_pillow, upright_rgb

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2
_UNSIGNED = _INTERLEAVED = 1
_GDAL_NO_DATA = 42113

# tifffile logs what our errors say too. An application that has set up logging still gets it.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def directories(file: IO[bytes]) -> Any:
    """Every image in the file, thumbnails too, each parsed when it is asked for."""
    import tifffile

    # The vendors' extensions would make later pages borrow the first one's tags.
    options: dict[str, Any] = {"is_lsm": False, "is_ndpi": False, "is_scanimage": False}
    return tifffile.TiffFile(file, name="image", offset=0, **options).pages


def pages(file: IO[bytes]) -> Iterator[Any]:
    """The file's pages, without its thumbnails, pyramid levels and masks."""
    return (page for page in directories(file) if not (page.is_reduced or page.is_mask))


def first_page(file: IO[bytes]) -> Any:
    if (page := next(pages(file), None)) is not None:
        return page
    if not directories(file):
        raise ValueError("it has no page")
    page = directories(file).first
    if page.subifds:
        raise ImageError("it is a camera's raw file or the like, with a preview; export a picture")
    return page


def check_last_page(file: IO[bytes]) -> None:
    """In a whole file the link after the last page is zero. tifffile stops at any broken one."""
    found = directories(file)
    file.seek(found.next_page_offset)
    if any(file.read(found.parent.tiff.offsetsize)):
        raise ValueError(f"pages are missing after the first {len(found)}")


def read_page(page: Any, file: IO[bytes]) -> Pixels:
    if is_scientific(page):
        return read_scientific(page)
    image = Image.open(file)
    image.seek(page.index)
    check_pixel_limit(image.size)
    return from_pillow(image)


def is_scientific(page: Any) -> bool:
    """Whether the page is grey or RGB, but not the plain kind that Pillow reads well."""
    if page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB):
        return False
    plain_bands = (3, 4) if page.photometric == _RGB else (1,)
    return bool(
        np.max(page.bitspersample) > 8
        or page.sampleformat != _UNSIGNED
        or page.samplesperpixel not in plain_bands
        or (page.samplesperpixel > 1 and page.planarconfig != _INTERLEAVED)
    )


def read_scientific(page: Any) -> Pixels:
    check_pixel_limit((page.imagewidth, page.imagelength))
    colour_count, alpha_band = _bands(page)
    if page.dtype is None or page.dtype.kind == "c" or page.imagedepth > 1:
        raise ImageError("it is a TIFF of complex or packed numbers, or a volume, not a picture")
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends) > page.parent.filehandle.size:
        raise ValueError("its pixels end early")
    # Bands come first or last, and the other of those two axes has length 1.
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples = planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)

    colours = samples[..., :colour_count]
    if colours.dtype != np.uint8 or page.bitspersample != 8:
        colours = scale_to_uint8(colours, page.nodata if _GDAL_NO_DATA in page.tags else None)
    if page.photometric == _MIN_IS_WHITE:
        colours = 255 - colours
    alpha = None if alpha_band is None else samples[..., alpha_band]
    if alpha is not None and _PREMULTIPLIED_ALPHA in page.extrasamples:
        opacity = scale_alpha(alpha)[..., None]
        colours, alpha = np.minimum(colours, opacity) + (255 - opacity), None
    orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
    return upright_rgb(to_pillow(colours, alpha), orientation, page.iccprofile)


def _bands(page: Any) -> tuple[int, int | None]:
    """How many bands hold the colour, and which one is alpha."""
    first_extra = page.samplesperpixel - len(page.extrasamples)
    extras = enumerate(page.extrasamples, first_extra)
    alpha_band = next((at for at, kind in extras if kind in (_PREMULTIPLIED_ALPHA, _ALPHA)), None)
    count = page.samplesperpixel - (alpha_band is not None)
    if page.photometric == _RGB and count >= 3:
        return 3, alpha_band
    if count not in (1, 3) or alpha_band not in (None, count):
        raise ImageError(
            f"it is a TIFF of {page.samplesperpixel} bands, and does not say which are red, green "
            "and blue; save one or three of them, or pass those as an array"
        )
    return count, alpha_band
