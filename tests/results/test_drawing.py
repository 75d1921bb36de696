import numpy as np
import pytest
from PIL import Image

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
