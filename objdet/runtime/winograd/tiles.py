"""The sparse matrices that turn a strip of pixels into tiles of values, and back."""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

Matrix = NDArray[np.floating[Any]]
Indices = NDArray[np.int32]
Weights = NDArray[np.float32]


class Scheme(NamedTuple):
    """The finite points, beside infinity; and the narrowest layer that they speed up."""

    points: tuple[float, ...]
    fewest_channels: int

    @property
    def side(self) -> int:
        """Of the pixels that a tile yields. It reads two more."""
        return len(self.points) - 1

    @property
    def products(self) -> int:
        return (self.side + 2) ** 2


class Strip(NamedTuple):
    """Whole images, or rows of one. `above` and `below` say whether the image goes on there."""

    images: int
    rows: int
    columns: int
    above: bool = False
    below: bool = False


def cut_strips(
    side: int, most_tiles: int, batch: int, height: int, width: int
) -> Iterator[tuple[int, Strip]]:
    """Strips of about equal size that cover a batch, each with the number of its first pixel."""

    def even_share(count: int, most: int) -> int:
        return math.ceil(count / math.ceil(count / max(most, 1)))

    down, across = math.ceil(height / side), math.ceil(width / side)
    if down * across <= most_tiles:
        step = even_share(batch, most_tiles // (down * across))
        for first in range(0, batch, step):
            yield first * height * width, Strip(min(step, batch - first), height, width)
        return
    step = side * even_share(down, most_tiles // across)
    for image in range(batch):
        for top in range(0, height, step):
            rows = min(step, height - top)
            yield (
                (image * height + top) * width,
                Strip(1, rows, width, top > 0, top + rows < height),
            )


class Sums(NamedTuple):
    """Weighted sums of a table's rows: a sparse matrix, in compressed rows."""

    rows: Tensor
    starts: Tensor
    weights: Tensor

    def __call__(self, table: Tensor) -> Tensor:
        return F.embedding_bag(
            self.rows,
            table,
            self.starts,
            mode="sum",
            per_sample_weights=self.weights,
            include_last_offset=True,
        )


@lru_cache(maxsize=48)
def sums_for(scheme: Scheme, strip: Strip, dtype: torch.dtype) -> tuple[Sums, Sums]:
    """From pixels to [tiles, points] values, and from [tiles, points] products to pixels."""
    of_pixels, _, of_products = transforms(scheme)
    side, reach = scheme.side, scheme.side + 2
    down, across = math.ceil(strip.rows / side), math.ceil(strip.columns / side)
    images = np.arange(strip.images, dtype=np.int32).reshape(-1, *[1] * 6)
    tiles = strip.images * down * across

    height = strip.above + strip.rows + strip.below
    ys, y_weights = _taps(of_pixels, np.arange(down) * side - 1 + strip.above, height)
    xs, x_weights = _taps(of_pixels, np.arange(across) * side - 1, strip.columns)
    vertical, horizontal = np.s_[:, None, :, None, :, None], np.s_[:, None, :, None, :]
    evaluate = _compress(
        (images * height + ys[vertical]) * strip.columns + xs[horizontal],
        y_weights[vertical] * x_weights[horizontal],
        dtype,
        empty_sums=(_round_count(tiles) - tiles) * scheme.products,
    )

    (points,), (weights,) = _taps(of_products, np.arange(1), reach)
    tile_y, y = np.divmod(np.arange(strip.rows, dtype=np.int32), side)
    tile_x, x = np.divmod(np.arange(strip.columns, dtype=np.int32), side)
    tile = (images * down + tile_y[:, None, None, None]) * across + tile_x[:, None, None]
    interpolate = _compress(
        (tile * reach + points[y][:, None, :, None]) * reach + points[x][:, None, :],
        weights[y][:, None, :, None] * weights[x][:, None, :],
        dtype,
    )
    return evaluate, interpolate


def _taps(matrix: Matrix, starts: NDArray[np.int64], size: int) -> tuple[Indices, Weights]:
    """[starts, rows, taps]: what each row of `matrix` reads from each start on, and how much."""
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, : np.count_nonzero(matrix, 1).max()]
    places = (starts[:, None, None] + columns).astype(np.int32)
    weights = np.take_along_axis(matrix, columns, 1) * ((places >= 0) & (places < size))
    return places, weights.astype(np.float32)


def _compress(rows: Indices, weights: Weights, dtype: torch.dtype, empty_sums: int = 0) -> Sums:
    """Each sum's taps are along the last two axes."""
    weights = np.broadcast_to(weights, rows.shape)
    counts = np.count_nonzero(weights, axis=(-2, -1)).ravel()
    starts = np.pad(counts, (1, empty_sums)).cumsum(dtype=np.int32)
    used = weights != 0
    return Sums(
        torch.from_numpy(rows[used]),
        torch.from_numpy(starts),
        torch.from_numpy(weights[used]).to(dtype),
    )


def _round_count(tiles: int) -> int:
    """oneDNN compiles for each count that it sees, and takes rows in fours or sixes."""
    return tiles + -tiles % (12 if tiles < 240 else 24)


@cache
def transforms(scheme: Scheme) -> tuple[Matrix, Matrix, Matrix]:
    """Along one axis, the matrices for the pixels, the weights and the products (Toom-Cook)."""

    def evaluation(coefficients: int) -> Matrix:
        finite = np.vander(np.array(scheme.points, float), coefficients, increasing=True)
        return np.vstack([finite, np.eye(coefficients)[-1]])

    of_pixels = np.linalg.inv(evaluation(scheme.side + 2)).T.round(12)
    return of_pixels, evaluation(3), evaluation(scheme.side).T
