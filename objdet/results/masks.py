"""An instance's mask: small until its pixels are asked for."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

from objdet.errors import ObjdetError
from objdet.results import polygons, rle
from objdet.results.fields import field_schema

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler
    from pydantic_core import CoreSchema


class Rle(TypedDict):
    """COCO's compressed run-length encoding; `size` is height, width."""

    size: list[int]
    counts: str


class Mask:
    """The pixels of one object, in an image of `width` x `height`.

    It holds the model's low-resolution grid until first used, and run lengths from then on.
    """

    __slots__ = ("_content", "_height", "_width")

    def __init__(self, edges: rle.Edges | Callable[[], rle.Edges], width: int, height: int) -> None:
        self._content = edges
        self._width, self._height = int(width), int(height)

    @classmethod
    def from_grid(
        cls,
        grid: NDArray[np.float32],
        extent: Sequence[float] | NDArray[np.floating[Any]],
        *,
        width: int,
        height: int,
        threshold: float = 0.5,
    ) -> "Mask":
        """Stretch `grid` over `extent` (x1, y1, x2, y2 in image pixels), when first needed.

        A pixel is in the mask if its centre samples at least `threshold`, which must be positive.
        Sampling is bilinear, with half-pixel centres and zeros beyond the grid.
        """
        x1, y1, x2, y2 = map(float, extent)
        edges = partial(rle.from_grid, grid, (x1, y1, x2, y2), threshold, width, height)
        return cls(edges, width, height)

    @classmethod
    def from_numpy(cls, pixels: NDArray[np.bool_]) -> "Mask":
        """The mask of a boolean array at the image's size."""
        pixels = np.asarray(pixels)
        if pixels.ndim != 2 or pixels.dtype != np.bool_ or not pixels.size:
            raise ObjdetError(
                f"a mask is a boolean array of height x width, not {pixels.dtype} {pixels.shape}"
            )
        height, width = pixels.shape
        return cls(rle.from_array(pixels), width, height)

    @classmethod
    def from_rle(cls, encoded: Mapping[str, Any]) -> "Mask":
        """The mask of a COCO RLE, compressed or not."""
        try:
            height, width = map(int, encoded["size"])
            if min(height, width) < 1:
                raise ValueError("its size is not positive")
            return cls(rle.decode(encoded["counts"], width * height), width, height)
        except KeyError as error:
            raise ObjdetError(f"a mask is not a COCO RLE: it has no {error}") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise ObjdetError(f"a mask is not a COCO RLE: {error}") from error

    @classmethod
    def join(cls, parts: Iterable[tuple["Mask", int, int]], *, width: int, height: int) -> "Mask":
        """The union of masks from crops of one image, each with its crop's left and top."""
        moved = [rle.move(part._edges, part.height, x, y, height) for part, x, y in parts]
        return cls(rle.union(moved), width, height)

    @property
    def width(self) -> int:
        """The image's width."""
        return self._width

    @property
    def height(self) -> int:
        """The image's height."""
        return self._height

    @property
    def area(self) -> int:
        """The number of pixels."""
        edges = self._edges
        return int((edges[1::2] - edges[::2]).sum())

    def to_window(self) -> tuple[NDArray[np.bool_], int, int]:
        """The smallest boolean array that holds the mask, and its left and top in the image."""
        return rle.to_window(self._edges, self._height)

    def to_numpy(self) -> NDArray[np.bool_]:
        """A new boolean array of the image's height x width."""
        window, left, top = self.to_window()
        pixels = np.zeros((self._height, self._width), bool)
        pixels[top : top + window.shape[0], left : left + window.shape[1]] = window
        return pixels

    def to_rle(self) -> Rle:
        """COCO's lossless compressed RLE, ready for JSON and for pycocotools."""
        counts = rle.encode(self._edges, self._width * self._height)
        return {"size": [self._height, self._width], "counts": counts}

    def to_polygons(self, tolerance: float = 0) -> list[polygons.Polygon]:
        """One `[outline, *holes]` for each connected part; a ring is an N x 2 array of x, y.

        As in GeoJSON, a ring ends on its first point. Rings pass midway between the centres of
        pixels inside and outside, so the pixel centres that they enclose are exactly the mask.
        With a `tolerance`, rings have fewer points, and stray by up to that many pixels.
        """
        if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
            raise ObjdetError(f"tolerance must be 0 or more pixels, not {tolerance!r}")
        exact = polygons.trace(*self.to_window())
        return [polygons.simplify(part, tolerance) for part in exact] if tolerance else exact

    @classmethod
    def __get_pydantic_core_schema__(cls, _: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        return field_schema(cls, handler.generate_schema(Rle), cls.from_rle, cls.to_rle)

    @property
    def _edges(self) -> rle.Edges:
        content = self._content  # Read once: another thread may be replacing it.
        if callable(content):
            content = self._content = content()
        return content

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mask):
            return NotImplemented
        same_size = (self._width, self._height) == (other._width, other._height)
        return same_size and np.array_equal(self._edges, other._edges)

    def __hash__(self) -> int:
        return hash((self._width, self._height, self._edges.tobytes()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask, (self._content, self._width, self._height)

    def __repr__(self) -> str:
        return f"Mask(area={self.area}, width={self._width}, height={self._height})"
