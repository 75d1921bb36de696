"""Any picture as the model sees it: upright, H x W x 3, RGB, uint8."""

from objdet.images.pages import count_pages, read_pages
from objdet.images.pixels import Frame, Pixels
from objdet.images.reading import ImageSource, read_image, source_path

__all__ = [
    "Frame", "ImageSource", "Pixels", "count_pages", "read_image", "read_pages", "source_path",
]  # fmt: skip
