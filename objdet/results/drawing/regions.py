"""The parts of a picture that must stay visible, and how much more of each may be hidden."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Rectangle: TypeAlias = tuple[int, int, int, int]  # Left, top, and just past the right and bottom.
Bitmap: TypeAlias = NDArray[np.bool_]

# 60% is promised; the rest is a margin for boxes that end part of the way through a pixel.
_MOST_HIDDEN = 0.36
_MOST_CELLS = 4096
_REGIONS_PER_CELL = 8


def part(bitmap: Bitmap, rectangle: Rectangle) -> Bitmap:
    """A view of `bitmap`, for a rectangle with no negative corner."""
    left, top, right, bottom = rectangle
    return bitmap[top:bottom, left:right]


class Region:
    """A detection's box. `spare` is how many more of its pixels may be hidden."""

    __slots__ = ("area", "bounds", "spare")

    def __init__(self, bounds: Rectangle) -> None:
        left, top, right, bottom = self.bounds = bounds
        self.area = (right - left) * (bottom - top)
        self.spare = 0

    def measure(self, ink: Bitmap) -> int:
        """Work out `spare` from the picture's opaque pixels. Negative if too many are hidden."""
        self.spare = int(_MOST_HIDDEN * self.area) - self._count(part(ink, self.bounds))
        return self.spare

    def erase(self, ink: Bitmap, kept: Bitmap) -> None:
        """Clear the ink on this region, but for the pixels in `kept`."""
        part(ink, self.bounds)[:] &= part(kept, self.bounds)

    def _count(self, ink: Bitmap) -> int:
        return int(np.count_nonzero(ink))


class MaskRegion(Region):
    """A detection's mask, kept at a bit a pixel: a huge photo may have hundreds of large ones."""

    __slots__ = ("_bits",)

    def __init__(self, window: Bitmap, left: int, top: int) -> None:
        height, width = window.shape
        super().__init__((left, top, left + width, top + height))
        self.area = int(np.count_nonzero(window))
        self._bits = np.packbits(window, axis=1)

    def window(self) -> Bitmap:
        """The mask within its bounds."""
        left, _, right, _ = self.bounds
        return np.unpackbits(self._bits, axis=1, count=right - left).view(bool)

    def erase(self, ink: Bitmap, kept: Bitmap) -> None:
        part(ink, self.bounds)[:] &= part(kept, self.bounds) | ~self.window()

    def pixels_under(self, rectangle: Rectangle) -> int:
        """How many of its pixels lie in a rectangle within its bounds."""
        (x1, y1, x2, y2), (left, top, _, _) = rectangle, self.bounds
        rows = np.unpackbits(self._bits[y1 - top : y2 - top], axis=1, count=x2 - left)
        return int(np.count_nonzero(rows.view(bool)[:, x1 - left :]))

    def _count(self, ink: Bitmap) -> int:
        return int(np.count_nonzero(ink & self.window()))


class _Band(NamedTuple):
    """The regions that cross some rows of the picture."""

    indices: NDArray[np.intp]
    lefts: NDArray[np.intp]
    rights: NDArray[np.intp]


class RegionGrid:
    """Finds the regions under a label without looking at all of them."""

    def __init__(self, regions: Sequence[Region], size: tuple[int, int]) -> None:
        # The tightest first, as they are the likeliest to rule a label out.
        self._regions = sorted((r for r in regions if r.area), key=lambda region: region.spare)
        self._bounds = np.array([r.bounds for r in self._regions], np.intp).reshape(-1, 4).T.copy()
        cell_count = min(len(regions) // _REGIONS_PER_CELL + 1, _MOST_CELLS)
        self._cell = math.ceil(math.sqrt(size[0] * size[1] / cell_count))
        self._by_cells: dict[Rectangle, list[Region]] = {}
        self._bands: dict[tuple[int, int], _Band] = {}

    def costs(self, rectangle: Rectangle) -> list[tuple[Region, int]] | None:
        """The pixels of each region that `rectangle` hides, or None if one cannot spare them."""
        x1, y1, x2, y2 = rectangle
        costs = []
        masks = []  # Counting a mask's pixels is slow, so it waits until every box has agreed.
        for region in self._near(rectangle):
            left, top, right, bottom = region.bounds
            if left < x2 and x1 < right and top < y2 and y1 < bottom:
                # Drawing's hottest lines: calls to min and max would take twice as long.
                left, right = left if left > x1 else x1, right if right < x2 else x2
                top, bottom = top if top > y1 else y1, bottom if bottom < y2 else y2
                if isinstance(region, MaskRegion):
                    masks.append((region, (left, top, right, bottom)))
                elif (hidden := (right - left) * (bottom - top)) > region.spare:
                    return None
                else:
                    costs.append((region, hidden))
        for mask, overlap in masks:
            if hidden := mask.pixels_under(overlap):
                if hidden > mask.spare:
                    return None
                costs.append((mask, hidden))
        return costs

    def _near(self, rectangle: Rectangle) -> list[Region]:
        (x1, y1, x2, y2), cell = rectangle, self._cell
        cells = (x1 // cell, y1 // cell, x2 // cell + 1, y2 // cell + 1)
        if (near := self._by_cells.get(cells)) is None:
            left, right = cells[0] * cell, cells[2] * cell
            band, lefts, rights = self._band(cells[1] * cell, cells[3] * cell)
            (found,) = ((lefts < right) & (left < rights)).nonzero()
            near = self._by_cells[cells] = [self._regions[index] for index in band[found].tolist()]
        return near

    def _band(self, top: int, bottom: int) -> _Band:
        if (band := self._bands.get((top, bottom))) is None:
            lefts, tops, rights, bottoms = self._bounds
            (found,) = ((tops < bottom) & (top < bottoms)).nonzero()
            band = self._bands[top, bottom] = _Band(found, lefts[found], rights[found])
        return band
