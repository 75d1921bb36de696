"""A mask's outline: traced, simplified, and in the hole-less form that label files have.

A ring is an N x 2 array of x, y that ends on its first point. A polygon is a list of rings: the
outline of one connected part, then its holes.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ring: TypeAlias = NDArray[np.float64]
Polygon: TypeAlias = list[Ring]

# In pixels. It is enough to straighten the staircase of a slanted edge, and too little to see.
_LABEL_TOLERANCE = 1.0
# A small object gets less, as a share of its side: a whole pixel would cut a tenth off a nucleus.
_TOLERANCE_PER_SIDE = 0.05
# A stray part or a hole of fewer pixels than this is noise that someone would have to delete.
_SPECK_AREA = 4


def trace(window: NDArray[np.bool_], left: int, top: int) -> list[Polygon]:
    """The exact polygons of a boolean array that lies at (`left`, `top`)."""
    from contourpy import contour_generator

    if not window.size:
        return []
    tracer = contour_generator(z=np.pad(window, 1), fill_type="OuterOffset")
    parts: Any = tracer.filled(0.5, 2)
    corner = np.array([left - 0.5, top - 0.5])
    return [
        [_corners(ring) for ring in np.split(points + corner, offsets[1:-1])]
        for points, offsets in zip(*parts, strict=True)
    ]


def simplify(polygon: Polygon, tolerance: float) -> Polygon:
    """Douglas-Peucker, in the form under which no ring collapses or crosses another."""
    import shapely

    outline, *holes = polygon
    simpler = shapely.Polygon(outline, holes).simplify(tolerance, preserve_topology=True)
    return [shapely.get_coordinates(ring) for ring in shapely.get_rings(simpler)]


def for_labels(polygons: Sequence[Polygon], box: Sequence[float]) -> list[Ring]:
    """A simplified ring for each part, the largest first, with its holes joined to it.

    An empty mask gets its `box`, since readers of label files fail on an object with no points.
    """
    if not polygons:
        x1, y1, x2, y2 = box
        return [np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2), (x1, y1)], np.float64)]
    largest, *others = sorted(polygons, key=lambda polygon: -_area(polygon[0]))
    tolerance = min(_LABEL_TOLERANCE, _TOLERANCE_PER_SIDE * math.sqrt(_area(largest[0])))
    rings = []
    for outline, *holes in [largest, *(part for part in others if not _is_speck(part[0]))]:
        kept = [outline, *(hole for hole in holes if not _is_speck(hole))]
        rings.append(join(simplify(kept, tolerance)))
    return rings


def join(rings: Sequence[Ring]) -> Ring:
    """One ring that fills as all of `rings` do.

    At its nearest point, it goes out to each further ring, round it, and back the same way.
    """
    joined = rings[0]
    for ring in rings[1:]:
        distances = np.linalg.norm(joined[:-1, None] - ring[None, :-1], axis=2)
        leave, enter = np.unravel_index(distances.argmin(), distances.shape)
        detour = [ring[enter:-1], ring[: enter + 1]]
        joined = np.concatenate([joined[: leave + 1], *detour, joined[leave:]])
    return joined


def _is_speck(ring: Ring) -> bool:
    # A traced ring cuts its four corners, and so encloses half a pixel less than it holds.
    return _area(ring) + 0.5 < _SPECK_AREA


def _area(ring: Ring) -> float:
    x, y = ring.T
    return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1])) / 2


def _corners(ring: Ring) -> Ring:
    """The ring without the points that lie along its straight sides."""
    steps = np.diff(ring, axis=0)
    (turns,) = (steps != np.roll(steps, 1, axis=0)).any(axis=1).nonzero()
    return ring.take(np.append(turns, turns[0]), axis=0)
