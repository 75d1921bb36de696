"""Simplified outlines, and the form in which label files hold them."""

import numpy as np
import pytest
import shapely
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from objdet import Mask, ObjdetError, Result
from objdet.results.polygons import for_labels, join
from testkit.scoring_support import ring_and_island

BOX = (1, 2, 5, 9)


def blobs(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (9, 12), np.uint8)
    return np.asarray(Image.fromarray(noise).resize((160, 120), Image.Resampling.BICUBIC)) > 120


def overlap(segmentation, pixels):
    filled = coco_mask.merge(coco_mask.frPyObjects(segmentation, *pixels.shape))
    return coco_mask.iou([filled], [Mask.from_numpy(pixels).to_rle()], [0])[0, 0]


def coco_polygons(pixels):
    height, width = pixels.shape
    masks = [Mask.from_numpy(pixels)]
    result = Result([BOX], [0.5], [0], labels=["a"], width=width, height=height, masks=masks)
    return result.to_coco(1, polygons=True)[0]["segmentation"]


@pytest.mark.parametrize("seed", range(5))
def test_simplified_rings_stay_within_the_tolerance(seed):
    mask = Mask.from_numpy(blobs(seed))
    exact, simple = mask.to_polygons(), mask.to_polygons(tolerance=1)
    assert [len(part) for part in simple] == [len(part) for part in exact]
    for before, after in zip(exact, simple, strict=True):
        assert shapely.Polygon(after[0], after[1:]).is_valid
        for ring, fewer in zip(before, after, strict=True):
            assert np.array_equal(fewer[0], fewer[-1])
            assert shapely.distance(shapely.points(ring), shapely.LinearRing(fewer)).max() <= 1.001
    assert sum(len(part[0]) for part in simple) < sum(len(part[0]) for part in exact) / 3


def test_a_pixel_survives_any_tolerance():
    ((outline,),) = Mask.from_numpy(np.ones((1, 1), bool)).to_polygons(50)
    assert shapely.Polygon(outline).area > 0


@pytest.mark.parametrize("tolerance", [-1, float("nan"), float("inf"), "1", None])
def test_a_senseless_tolerance_is_refused(tolerance):
    with pytest.raises(ObjdetError, match="tolerance"):
        Mask.from_numpy(blobs(0)).to_polygons(tolerance)


@pytest.mark.parametrize("pixels", [*map(blobs, range(5)), ring_and_island(160, 120)])
def test_label_polygons_keep_holes_and_parts(pixels):
    assert overlap(coco_polygons(pixels), pixels) > 0.94
    one_ring = join(for_labels(Mask.from_numpy(pixels).to_polygons(), BOX))
    assert overlap([one_ring.ravel().tolist()], pixels) > 0.94


def test_a_small_object_keeps_its_shape():
    ImageDraw.Draw(picture := Image.new("1", (20, 20))).ellipse((5, 5, 13, 13), fill=1)
    assert overlap(coco_polygons(np.asarray(picture)), np.asarray(picture)) > 0.95


def test_specks_go_unless_they_are_all_that_there_is():
    pixels = np.zeros((40, 40), bool)
    pixels[1, 1] = True
    assert len(coco_polygons(pixels)) == 1
    pixels[10:35, 10:35] = True
    pixels[20, 20] = False
    (square,) = coco_polygons(pixels)
    assert len(square) == 8


def test_an_empty_mask_gets_its_box():
    assert coco_polygons(np.zeros((10, 10), bool)) == [[1, 2, 5, 2, 5, 9, 1, 9]]
