"""JPEG: ordinary files, and telling one that lacks only its end marker from a cut one."""

import io
import re
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image

from objdet.images.pixels import Pixels, exif_orientation, from_pillow
from objdet.images.profiles import transform_to_srgb

_END = b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN = 0xC0, 0xC1, 0xC2, 0xDA
_NOISE = bytes(range(254, 0, -1))  # Unlike the zeros that a decoder assumes, and with no marker.
# With every restart marker, for a file that was cut just where one was due.
_FILLER = _NOISE + b"".join(bytes([0xFF, marker]) + _NOISE for marker in range(0xD0, 0xD8))


def read_ordinary(image: Image.Image, file: IO[bytes]) -> Pixels | None:
    """The pixels of a whole colour JPEG that needs no turning or other change.

    libjpeg-turbo writes them straight into an array, a quarter sooner than through Pillow.
    """
    if (image.format, image.mode) != ("JPEG", "RGB") or exif_orientation(image) != 1:
        return None
    profile = image.info.get("icc_profile")
    if isinstance(profile, bytes) and transform_to_srgb(profile, "RGB"):
        return None
    import imagecodecs

    file.seek(0)
    # Pillow tells a damaged file from one that the application allows to be cut short.
    with suppress(imagecodecs.Jpeg8Error):
        if (data := file.read()).endswith(_END):
            return np.asarray(imagecodecs.jpeg8_decode(data, outcolorspace="RGB"))
    return None


def read_unterminated(data: bytes) -> Pixels | None:
    """The picture, if nothing but the end marker is missing, as camera traps write it."""
    if data.endswith(bytes(16)):  # Space that was reserved and never written.
        data = data.rstrip(b"\0")
    data = data.removesuffix(b"\xff")
    return _decode_if_whole(data) if _has_every_scan(data) else None


def has_grey_corner(pixels: Pixels) -> bool:
    """Whether the pixel decoded last, in any orientation, may be the grey of missing data."""
    return [128] * 3 in pixels[[0, 0, -1, -1], [0, -1, 0, -1]].tolist()


def was_closed_early(data: bytes) -> bool:
    """Whether the end marker was put on a cut file, as recovery tools and some cameras do."""
    return data.endswith(_END) and _decode_if_whole(data.removesuffix(_END)) is None


def _decode_if_whole(data: bytes) -> Pixels | None:
    """Given an end marker, a decoder makes up any pixels that it lacks. So decode again with
    noise before the marker, which changes the picture only if the decoder was still reading.
    """
    closed, filled = (from_pillow(Image.open(io.BytesIO(data + f + _END))) for f in (b"", _FILLER))
    return closed if np.array_equal(closed, filled) else None


def _has_every_scan(data: bytes) -> bool:
    """Whether scans have begun for the last bit of each component's 64 coefficients."""
    due: set[tuple[int, int]] = set()
    position, has_frame = 0, False
    while segment := _SEGMENT.search(data, position):
        position = segment.start(2) + int.from_bytes(segment[2])
        marker, body = segment[1][0], data[segment.end() : position]
        if position > len(data):
            return False
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
            due, has_frame = {(part, k) for part in body[6::3] for k in range(64)}, True
        elif marker == _SCAN and body[-1] & 0x0F == 0:
            due -= {(part, k) for part in body[1:-3:2] for k in range(body[-3], body[-2] + 1)}
    return has_frame and not due
