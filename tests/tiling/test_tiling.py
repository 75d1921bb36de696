import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

from objdet import Frame, Mask, ObjdetError, Result, read_image
from objdet.tiling.merge import without_rival_classes
from objdet.tiling.overlaps import overlapping_pairs
from objdet.tiling.plan import plan_views, predict_tiled
from testkit.seeded_models import PHOTOS, tiny_model

TILE = 100


def perfect_model(*, masks=True, sees_whole=True, cap=255):
    """Finds each shade of red exactly, as far as the crop shows it. All are of one class."""

    def predict(crop):
        shades = crop[..., 0]
        is_blind = max(shades.shape) > TILE and not sees_whole
        found = [] if is_blind else [shades == shade for shade in np.unique(shades) if shade][:cap]
        return Result(
            [Image.fromarray(pixels).getbbox() for pixels in found],
            [0.9] * len(found),
            [0] * len(found),
            labels=["thing"],
            width=crop.shape[1],
            height=crop.shape[0],
            masks=[Mask.from_numpy(pixels) for pixels in found] if masks else None,
            mask_scores=[0.5] * len(found) if masks else None,
        )

    return lambda crops: map(predict, crops)


def scene(shapes, size=(340, 260)):
    picture = Image.new("RGB", size)
    for shade, (kind, corners) in enumerate(shapes, 1):
        options = {"width": 7} if kind == "line" else {}
        getattr(ImageDraw.Draw(picture), kind)(list(corners), fill=(shade, 0, 0), **options)
    return np.asarray(picture)


def assert_found_exactly(pixels, **options):
    result = predict_tiled(pixels, TILE, perfect_model(**options), source=None)
    (truth,) = perfect_model(masks=options.get("masks", True))([pixels])
    assert sorted(result.boxes.round(3).tolist()) == sorted(truth.boxes.tolist())
    assert {found.mask for found in result} == {found.mask for found in truth}
    return result


@pytest.mark.parametrize("size", [(101, 100), (340, 260), (10_000, 10), (99, 1000)])
def test_tiles_have_one_shape_and_overlap_to_cover_the_image(size):
    whole, *tiles = plan_views(*size, TILE)
    assert whole == (0, 0, *size)
    assert len({(view.x2 - view.x1, view.y2 - view.y1) for view in tiles}) == 1
    assert (tiles[0][:2], tiles[-1][2:]) == ((0, 0), size)
    for axis in (0, 1):
        assert (np.diff(sorted({view[axis] for view in tiles})) <= 0.8 * TILE).all()


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("sees_whole", [True, False])
@pytest.mark.parametrize("kind", ["rectangle", "ellipse"])
def test_an_object_anywhere_and_of_any_size_comes_out_once_and_whole(masks, sees_whole, kind):
    rng = np.random.default_rng(0)
    for _ in range(60):
        corner = rng.integers(0, 200, 2)
        corners = (*corner, *(corner + rng.integers(6, rng.choice([30, 250]), 2)))
        assert_found_exactly(scene([(kind, corners)]), masks=masks, sees_whole=sees_whole)


@pytest.mark.parametrize("masks", [True, False])
def test_a_crowd_stays_apart_and_no_cap_cuts_the_total(masks):
    cells = [(x, y) for x in range(3, 320, 21) for y in range(5, 230, 27)]
    pixels = scene([("ellipse", (x, y, x + 24, y + 30)) for x, y in cells])
    assert len(assert_found_exactly(pixels, masks=masks, cap=50)) == len(cells) > 100


def test_masks_tell_slanted_neighbours_apart():
    poles = [("line", (10 + 14 * n, 20, 210 + 14 * n, 240)) for n in range(4)]
    assert_found_exactly(scene(poles), sees_whole=False)


def test_a_small_object_inside_a_large_one_of_its_class_survives():
    assert_found_exactly(
        scene([("rectangle", (20, 20, 300, 240)), ("ellipse", (85, 85, 110, 110))])
    )


def test_an_object_that_only_the_whole_view_finds_is_kept():
    pixels, model = scene([("ellipse", (20, 20, 300, 240))]), perfect_model()

    def blind_tiles(crops):
        return (result if result.width > TILE else result[:0] for result in model(crops))

    assert predict_tiled(pixels, TILE, blind_tiles, source=None) == next(model([pixels]))


def test_a_piece_taken_for_another_class_is_dropped():
    pixels, model = scene([("ellipse", (60, 10, 95, 45))]), perfect_model(masks=False)

    def misread_pieces(crops):
        for found in model(crops):
            is_piece = found.boxes[:, 0] == 0
            size = {"width": found.width, "height": found.height}
            yield Result(found.boxes, found.scores, is_piece, labels=["cup", "bowl"], **size)

    (found,) = predict_tiled(pixels, TILE, misread_pieces, source=None)
    assert (found.label, found.box) == ("cup", (60, 10, 96, 46))


def test_the_whole_views_misplaced_double_is_dropped():
    pixels, model = scene([("rectangle", (10, 10, 39, 39))]), perfect_model()

    def misplace(crops):
        return model(np.roll(crop, 25, axis=1) if len(crop) > TILE else crop for crop in crops)

    assert predict_tiled(pixels, TILE, misplace, source=None) == next(model([pixels]))


def test_an_empty_image_gives_an_empty_result():
    result = assert_found_exactly(scene([]))
    assert (result.boxes.shape, result.masks, result.draw().size) == ((0, 4), (), (340, 260))


@pytest.mark.parametrize("tile", [0, -640, 8, 64.5, "640", True])
def test_a_senseless_tile_is_refused(tile):
    with pytest.raises(ObjdetError, match="tile must be"):
        tiny_model().predict(scene([]), tile=tile)


def test_overlapping_pairs_equal_comparing_all_against_all():
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 1000, (1500, 2))
    boxes = np.hstack([corners, corners + rng.choice([1, 10, 30, 40, 900], (1500, 2))])
    classes = rng.integers(0, 2, 1500)
    meets = (boxes[:, None, :2] < boxes[None, :, 2:]).all(axis=2)
    expected = np.triu(meets & meets.T & (classes[:, None] == classes), 1).nonzero()
    assert np.array_equal(overlapping_pairs(boxes.astype(np.float32), classes), expected)


def test_only_a_box_that_is_kept_removes_one_of_another_class():
    boxes = [(0, 0, 10, 10), (2, 0, 12, 10), (4, 0, 14, 10), (0, 0, 10, 9)]
    result = Result(boxes, [0.9, 0.8, 0.7, 0.6], [0, 1, 2, 0], labels="abc", width=20, height=20)
    assert without_rival_classes(result, 0.5) == result[[0, 2, 3]]
    assert without_rival_classes(result[:0], 0.5) == result[:0]


def test_tiles_merge_classes():
    def rivals(result):
        boxes = torch.tensor(result.boxes)
        differ = result.class_ids[:, None] != result.class_ids
        return ((box_iou(boxes, boxes).numpy() > 0.3) & differ).sum()

    model, photo = tiny_model(masks=False), PHOTOS["landscape.jpg"]
    options = {"tile": 256, "iou_threshold": 0.3, "min_score": 0.05}
    assert rivals(model.predict(photo, **options)) > 0
    merged = model.predict(photo, merge_classes=True, **options)
    assert len(merged) > 0 == rivals(merged)


def test_tiles_keep_each_classs_threshold_and_a_frames_place():
    model, frame = tiny_model(masks=False), Frame(4, 0.5, read_image(PHOTOS["landscape.jpg"]))
    before = model.predict(frame, tile=256)
    ((label, _),) = before.counts.most_common(1)
    bar = float(np.median([found.score for found in before if found.label == label]))
    after = model.predict(frame, tile=256, min_score={label: bar})
    assert min(found.score for found in after if found.label == label) > bar
    assert (after.frame, after.time) == (4, 0.5)


def test_tiles_through_a_model():
    model, photo = tiny_model(), PHOTOS["landscape.jpg"]
    result = model.predict(photo, tile=256, max_detections=3)
    assert len(result) > 3
    assert (np.diff(result.scores) <= 0).all()
    assert (result.boxes >= 0).all()
    assert (result.boxes <= [result.width, result.height] * 2).all()
    assert result[0].mask.to_numpy().shape == (result.height, result.width)
    assert result.source == str(photo)
    assert model.predict(photo, tile=5000) == model.predict(photo)
