"""What a prediction returns. Nothing here imports torch."""

from objdet.results.masks import Mask
from objdet.results.result import Box, Detection, Result

__all__ = ["Box", "Detection", "Mask", "Result"]
