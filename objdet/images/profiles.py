"""Colour profiles that are too far from sRGB to be passed over."""

import io
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

# In 8-bit levels, on average. Display P3 and Adobe RGB stay under it, and are read as the original
# frameworks read them, at no cost in time.
_TOLERATED_SHIFT = 20
_PROBE_LEVELS = (48, 96, 144, 192)


@lru_cache(maxsize=16)
def transform_to_srgb(profile: bytes, mode: str) -> Any:
    """The ImageCms transform for RGB or CMYK pixels, or None if they can do without."""
    from PIL import ImageCms

    try:
        source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        # Without its cache of one pixel, a transform can be shared by threads.
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:  # Viewers ignore a broken or mismatched profile too.
        return None
    colours = bytes(
        level for colour in product(_PROBE_LEVELS, repeat=len(mode)) for level in colour
    )
    probe = Image.frombytes(mode, (len(colours) // len(mode), 1), colours)
    shift = np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB")))
    return transform if shift.mean() > _TOLERATED_SHIFT else None
