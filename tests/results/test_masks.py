import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

from objdet import Mask, ObjdetError


def sampled(grid, extent, width, height):
    """The definition of a pasted mask's values, by torch."""
    x1, y1, x2, y2 = extent
    xs = (torch.arange(width, dtype=torch.float64) + 0.5 - x1) / (x2 - x1) * 2 - 1
    ys = (torch.arange(height, dtype=torch.float64) + 0.5 - y1) / (y2 - y1) * 2 - 1
    points = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)
    values = torch.from_numpy(grid).double()[None, None]
    return torch.nn.functional.grid_sample(values, points[None], align_corners=False)[0, 0].numpy()


def random_pixels(seed):
    rng = np.random.default_rng(seed)
    density = (0, 0.05, 0.5, 0.95, 1)[seed % 5]
    return rng.random(rng.integers(1, 40, 2)) < density


def enclosed(ring, shape):
    """The pixel centres inside a ring, by counting crossings."""
    y, x = np.indices(shape)[..., None] + 0.5
    (x1, y1), (x2, y2) = ring[:-1].T, ring[1:].T
    with np.errstate(divide="ignore", invalid="ignore"):
        crosses = ((y1 > y) != (y2 > y)) & (x < x1 + (y - y1) * (x2 - x1) / (y2 - y1))
    return crosses.sum(axis=-1) % 2 == 1


def test_pasting_equals_bilinear_sampling():
    rng = np.random.default_rng(0)
    for _ in range(400):
        width, height = rng.integers(1, 90, 2)
        grid = rng.random(rng.integers(1, 30, 2), np.float32)
        corner = rng.uniform(-30, 60, 2)
        extent = (*corner, *(corner + rng.uniform(0.3, 120, 2)))
        threshold = rng.choice([0.1, 0.5, 0.8])
        mask = Mask.from_grid(grid, extent, width=width, height=height, threshold=threshold)
        values = sampled(grid, extent, width, height)
        clear = np.abs(values - threshold) > 1e-5
        assert np.array_equal(mask.to_numpy()[clear], (values >= threshold)[clear])
        assert mask == Mask.from_numpy(mask.to_numpy())


@pytest.mark.parametrize("side", [8, 16, 32])
def test_a_value_exactly_at_the_threshold_is_inside(side):
    grid = np.random.default_rng(side).integers(0, 3, (16, 16)).astype(np.float32) / 2
    mask = Mask.from_grid(grid, (0, 0, side, side), width=side, height=side)
    assert np.array_equal(mask.to_numpy(), sampled(grid, (0, 0, side, side), side, side) >= 0.5)


@pytest.mark.parametrize(
    "extent", [(5, 5, 5, 9), (9, 9, 2, 2), (50, 0, 60, 9), (0, -30, 9, -20), (0, 0, np.nan, 9)]
)
def test_an_empty_or_outside_extent_gives_an_empty_mask(extent):
    mask = Mask.from_grid(np.ones((4, 4), np.float32), extent, width=20, height=10)
    assert (mask.area, mask.to_polygons(), mask.to_window()[0].size) == (0, [], 0)
    assert mask.to_numpy().shape == (10, 20)
    assert coco_mask.area(mask.to_rle()) == 0


def test_rle_is_pycocotools_own_and_lossless():
    for seed in range(200):
        pixels = random_pixels(seed)
        mask = Mask.from_numpy(pixels)
        theirs = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
        assert mask.to_rle() == {"size": theirs["size"], "counts": theirs["counts"].decode()}
        assert Mask.from_rle(theirs) == Mask.from_rle(mask.to_rle()) == mask
        assert np.array_equal(mask.to_numpy(), pixels)
        assert mask.area == pixels.sum()


def test_uncompressed_rle_is_read():
    mask = Mask.from_rle({"size": [2, 3], "counts": [1, 2, 0, 1, 2]})
    assert mask.to_numpy().tolist() == [[False, True, False], [True, True, False]]


@pytest.mark.parametrize("counts", ["", "5", "é", "o", "6~", "o" * 30 + "0", [7, -1], None, [[6]]])
def test_broken_rle_is_refused(counts):
    with pytest.raises(ObjdetError, match="not a COCO RLE"):
        Mask.from_rle({"size": [2, 3], "counts": counts})


def test_a_mask_in_a_gigapixel_image_stays_small():
    tracemalloc.start()
    grid = np.ones((28, 28), np.float32)
    mask = Mask.from_grid(grid, (30_000, 20_000, 30_300, 20_200), width=40_000, height=25_000)
    again = Mask.from_rle(mask.to_rle())
    (polygon,) = again.to_polygons()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert again.area == coco_mask.area(mask.to_rle()) == pytest.approx(60_000, rel=0.01)
    assert polygon[0].min(axis=0).tolist() == [30_000, 20_000]
    assert peak < 50e6


def test_polygons_keep_holes_and_islands_in_them():
    pixels = np.zeros((30, 40), bool)
    pixels[2:28, 5:35], pixels[8:22, 10:30], pixels[12:16, 15:20] = True, False, True
    assert sorted(map(len, Mask.from_numpy(pixels).to_polygons())) == [1, 2]


def test_polygons_enclose_exactly_the_mask():
    for seed in range(25):
        pixels = random_pixels(seed)
        filled = np.zeros_like(pixels)
        for outline, *holes in Mask.from_numpy(pixels).to_polygons():
            part = enclosed(outline, pixels.shape)
            for hole in holes:
                part &= ~enclosed(hole, pixels.shape)
            filled |= part
        assert np.array_equal(filled, pixels)


def test_joining_is_a_union_in_the_larger_image():
    rng = np.random.default_rng(1)
    for seed in range(50):
        expected, parts = np.zeros((60, 70), bool), []
        for crop in (random_pixels(seed), random_pixels(seed * 7), random_pixels(seed * 3)):
            left, top = rng.integers(0, 21, 2)
            expected[top : top + crop.shape[0], left : left + crop.shape[1]] |= crop
            parts.append((Mask.from_numpy(crop), left, top))
        assert Mask.join(parts, width=70, height=60) == Mask.from_numpy(expected)


def test_a_mask_pickles_before_and_after_use():
    mask = Mask.from_grid(np.eye(5, dtype=np.float32), (1, 2, 30, 20), width=40, height=30)
    before = pickle.loads(pickle.dumps(mask))
    assert mask.area > 0
    assert {before, pickle.loads(pickle.dumps(mask))} == {mask}
