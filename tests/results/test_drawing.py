import numpy as np
import pytest
from PIL import Image

from objdet import Mask, ObjdetError, Result
from objdet.results import coco
from objdet.results.drawing import class_colour
from tests.results.made_results import made_result


def drawn(boxes, class_ids=None, size=(400, 300), **fields):
    result = made_result(boxes, class_ids, size=size, **fields)
    return np.asarray(result.draw(Image.new("RGB", size, (90, 90, 90))))


def label_rows(pixels, below):
    return np.count_nonzero((pixels[:below] != 90).any(axis=(1, 2)))


def test_boxes_are_solid_masks_translucent_and_the_rest_untouched():
    pixels, colour = drawn([(100, 100, 300, 250)], [3]), class_colour(3)
    assert tuple(pixels[170, 100]) == colour
    opacity = (pixels[170, 200] - 90.0) / (np.array(colour) - 90)
    assert opacity == pytest.approx([0.4] * 3, abs=0.1)
    assert (pixels[251:] == 90).all()
    assert (drawn([(100, 100, 300, 250)], masks=False)[170, 200] == 90).all()


def test_a_class_keeps_its_colour_whatever_else_is_there():
    alone = drawn([(200, 100, 300, 250)], [7])
    accompanied = drawn([(10, 30, 60, 90), (200, 100, 300, 250)], [2, 7])
    assert np.array_equal(alone[110:, 200:], accompanied[110:, 200:])
    assert len({class_colour(class_id) for class_id in range(80)}) == 80


def test_the_callers_image_is_left_alone():
    array = np.zeros((120, 200, 3), np.uint8)
    picture = Image.fromarray(array)
    for image in (array, picture):
        assert np.asarray(made_result([(10, 30, 90, 90)]).draw(image)).any()
        assert not np.asarray(image).any()


def test_labels_grow_with_the_picture():
    small = label_rows(drawn([(100, 100, 300, 250)]), below=100)
    large = label_rows(drawn([(800, 800, 2400, 2000)], size=(3200, 2400)), below=800)
    assert small >= 12
    assert large > 5 * small


def test_a_label_stays_inside_the_picture():
    def ink(box):
        pixels = drawn([box], masks=False)
        return np.count_nonzero((pixels == 0).all(axis=2) | (pixels == 255).all(axis=2))

    assert ink((395, 0, 400, 5)) == ink((100, 100, 105, 105)) > 0


def test_labels_of_one_spot_do_not_hide_each_other():
    pixels = drawn([(100, 100, 300, 250)] * 2, [1, 2], masks=False)
    above = {tuple(colour) for colour in pixels[:100].reshape(-1, 3)}
    assert {class_colour(1), class_colour(2)} <= above


@pytest.mark.parametrize("size", [(1, 1), (10_000, 10), (10, 10_000)])
@pytest.mark.parametrize("label", ["", "crème\nbrûlée", "猫", "long " * 50])
def test_odd_sizes_and_names(size, label):
    pixels = drawn([(0, 0, *size), (0, 0, 0, 0)], size=size, labels=[label])
    assert pixels.shape == (*size[::-1], 3)
    assert (pixels != 90).any()


def opacities(result, **options):
    """How far each pixel is hidden, from 0 to 1, found by drawing on black and on white."""
    size = (result.width, result.height)
    black, white = (
        np.asarray(result.draw(Image.new("RGB", size, shade), **options).getchannel("G"))
        for shade in ("black", "white")
    )
    return 1 - (white - black) / np.float32(255)


def least_visible(result, **options):
    """The smallest share of a box or mask that is untouched, or under no more than one tint."""
    is_visible = opacities(result, **options) < (0.45 if result.masks else 0.001)
    parts = [is_visible[y1:y2, x1:x2] for x1, y1, x2, y2 in result.boxes.round().astype(int)]
    for mask in result.masks or []:
        window, left, top = mask.to_window()
        parts.append(is_visible[top:, left:][: window.shape[0], : window.shape[1]][window])
    return min(part.mean() for part in parts if part.size)


def scene(boxes, size, rng=None):
    """With `rng`, the objects have masks: discs, rings, thin bars, speckles and whole boxes."""
    boxes = np.clip(boxes, 0, size * 2)
    masks = None
    if rng is not None:
        y, x = np.indices((28, 28)) - 13.5
        radius = np.hypot(x, y)
        shapes = [radius < 14, abs(radius - 12) < 2, abs(x - y) < 2, rng.random(x.shape) < 0.5]
        grids = np.array([*shapes, radius > 0], np.float32)
        masks = [
            Mask.from_grid(rng.choice(grids), box, width=size[0], height=size[1]) for box in boxes
        ]
    scores, class_ids = np.linspace(0.99, 0.3, len(boxes)), np.arange(len(boxes)) % 80
    return Result(
        boxes, scores, class_ids, labels=coco.LABELS, width=size[0], height=size[1], masks=masks
    )


def grid(rng, size):
    side = rng.choice([2, 3, 5, 8, 12, 20, 40])
    step = side + rng.choice([-1, 0, 1, side / 2])
    corners = np.indices((12, 12)).reshape(2, -1).T * step + rng.uniform(0, 9)
    return np.hstack([corners, corners + side])


def crowd(rng, size):
    centres = rng.normal(0.5, rng.uniform(0.02, 0.3), (rng.integers(2, 150), 2)) * size
    halves = np.exp(rng.uniform(-0.5, 4.5, centres.shape))
    return np.hstack([centres - halves, centres + halves])


def nested(rng, size):
    insets = np.arange(40)[:, None] * rng.uniform(0, 4) * [1, 1, -1, -1]
    return rng.permutation(np.array([0, 0, *size]) + insets)


def on_the_edges(rng, size):
    centres = rng.choice([0, 0, 0.5, 1, 1], (20, 2)) * size + rng.normal(0, 10, (20, 2))
    halves = rng.uniform(1, 40, centres.shape)
    return np.hstack([centres - halves, centres + halves])


@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.parametrize("layout", [grid, crowd, nested, on_the_edges])
def test_most_of_every_object_stays_visible(layout, has_masks):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        size = tuple(rng.integers(60, 700, 2).tolist())
        result = scene(layout(rng, size), size, rng if has_masks else None)
        assert least_visible(result) >= 0.6, f"seed {seed}"
        assert opacities(result).any()


def test_tiny_objects_on_a_huge_photo_are_visible_and_marked():
    car, speck_on_an_outline, large = (900, 900, 960, 940), (2002, 700, 2012, 710), (2000, 300)
    result = scene([car, speck_on_an_outline, (*large, 3900, 2500)], (4000, 3000))
    assert least_visible(result) >= 0.6
    hidden = opacities(result)
    assert 4 <= hidden[920, 880:930].sum() <= 10
    assert hidden[800:890, 900:1100].all()


def test_a_dense_grid_keeps_whole_outlines_and_sheds_its_labels():
    corners = np.indices((21, 21)).reshape(2, -1).T * 24 + 6
    result = scene(np.hstack([corners, corners + 16]), (512, 512))
    hidden = opacities(result)
    assert all(hidden[y : y + 16, x].all() and hidden[y, x : x + 16].all() for x, y in corners)
    assert least_visible(result) >= 0.6
    assert least_visible(result, labels=True) < 0.1


def test_objects_too_small_for_an_outline_get_dots():
    corners = np.indices((20, 20)).reshape(2, -1).T * 6
    hidden = opacities(scene(np.hstack([corners, corners + 6]), (120, 120)))
    assert all(hidden[y : y + 6, x : x + 6].any() for x, y in corners)


@pytest.mark.parametrize("side", [0.3, 2.5, 6.8])
def test_pixels_that_a_speck_partly_covers_stay_clear(side):
    hidden = opacities(scene([(50.6, 50.6, 50.6 + side, 50.6 + side)], (200, 200)))
    end = int(50.6 + side) + 1
    assert not hidden[50:end, 50:end].any()
    assert hidden[50, [49, end]].all()


def test_an_ordinary_photo_keeps_every_label():
    boxes = [(40, 60, 200, 400), (170, 80, 330, 420), (0, 0, 640, 480), (400, 300, 420, 330)]
    result = scene(boxes, (640, 480))
    bare, auto, every = (opacities(result, labels=choice) for choice in (False, "auto", True))
    assert (auto - bare).sum() > 4 * 1000
    assert auto.sum() == pytest.approx(every.sum(), rel=0.02)


def test_the_smallest_mask_alone_tints_a_pixel():
    nest = [(20, 40, 380, 290), (100, 100, 300, 250), (60, 70, 340, 270)]
    assert np.array_equal(drawn(nest, [1, 2, 3])[170, 200], drawn(nest[1:2], [2])[170, 200])


@pytest.mark.parametrize("width", [0, 1, 7, np.int64(30)])
@pytest.mark.parametrize("side", [10, 200])
def test_a_chosen_line_width_is_kept(width, side):
    result = scene([(50, 50, 50 + side, 50 + side)], (400, 300))
    assert opacities(result, labels=False, line_width=width)[50 + side // 2].sum() == 2 * width


@pytest.mark.parametrize(
    "options",
    [{"labels": "off"}, {"line_width": -1}, {"line_width": 1.5}, {"font": "no such.ttf"},
     {"font": __file__}, {"font": 12}],
)  # fmt: skip
def test_a_bad_option_is_named(options):
    with pytest.raises(ObjdetError, match=f"{next(iter(options))} must be"):
        opacities(made_result([]), **options)
