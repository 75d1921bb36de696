import copy
import io
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from objdet import Box, Detection, ImageError, ObjdetError, Result
from tests.results.made_results import made_result

BOXES = [(10.123456, 20.5, 60.25, 90), (100, 5, 199.99, 50), (70, 60, 120, 120)]
CLASSES = [15, 79, 15]
GREY = np.full((120, 200, 3), 90, np.uint8)


@pytest.fixture
def result(tmp_path):
    Image.fromarray(GREY).save(path := tmp_path / "a.png")
    return made_result(BOXES, CLASSES, source=str(path), mask_scores=[0.9, 0.5, 0.1])


def test_detections_hold_plain_python_values(result):
    first = result[0]
    assert (first.label, first.class_id) == ("cat", 15)
    assert type(first.class_id) is int
    assert {type(value) for value in (first.score, first.mask_score, *first.box)} == {float}
    assert isinstance(first.box, Box)
    assert first.box == pytest.approx(BOXES[0])
    assert list(result) == [result[0], result[np.int64(1)], result[-1]]
    assert isinstance(first, Detection)
    with pytest.raises(IndexError):
        result[3]


def test_slices_and_arrays_select_every_column(result):
    assert list(result[1:]) == list(result)[1:]
    assert list(result[result.class_ids == 15]) == list(result[[0, 2]]) == [result[0], result[2]]
    assert result[[]] == result[:0]


def test_an_empty_result_has_the_same_types_and_shapes(result):
    for empty in (result[:0], made_result([]), Result.from_dict(result[:0].to_dict())):
        assert not empty
        assert (empty.boxes.shape, empty.scores.shape, empty.class_ids.shape) == (
            (0, 4),
            (0,),
            (0,),
        )
        for name in ("boxes", "scores", "class_ids"):
            assert getattr(empty, name).dtype == getattr(result, name).dtype
        assert empty.to_coco(1) == empty.to_dict()["detections"] == []
        assert np.array_equal(empty.draw(GREY), GREY)


@pytest.mark.parametrize(
    "remake",
    [
        lambda result: result[:],
        lambda result: pickle.loads(pickle.dumps(result)),
        lambda result: Result.from_dict(json.loads(json.dumps(result.to_dict()))),
        copy.deepcopy,
    ],
    ids=["slice", "pickle", "json", "copy"],
)
def test_a_remade_result_behaves_like_the_original(result, remake):
    again = remake(result)
    assert again == result != result[1:]
    assert again.to_dict() == result.to_dict()
    assert again.to_coco(7) == result.to_coco(7)
    assert again.draw() == result.draw()
    with pytest.raises(ValueError, match="read-only"):
        again.boxes[0] = 0
    with pytest.raises(AttributeError):
        again.width = 1


def test_the_row_format(result):
    row = result.to_dict()
    assert list(row) == ["image", "width", "height", "detections"]
    assert row["detections"][0] == {
        "class_id": 15,
        "label": "cat",
        "score": 0.987654,
        "box": [10.123456, 20.5, 60.25, 90.0],
        "mask": result[0].mask.to_rle(),
        "mask_score": 0.9,
    }
    plain = made_result(BOXES, masks=False).to_dict()
    assert plain["image"] is None
    assert list(plain["detections"][0]) == ["class_id", "label", "score", "box"]
    assert Result.from_dict(plain | {"frame": 3, "time": 0.1})[0].mask is None


def test_rows_keep_every_bit_of_any_coordinate():
    boxes = 10 ** np.random.default_rng(0).uniform(-12, 5, (2000, 4))
    result = made_result(boxes, masks=False)
    assert np.array_equal(Result.from_dict(result.to_dict()).boxes, result.boxes)


def test_coco_entries(result):
    entry = result.to_coco(42)[1]
    assert (entry["image_id"], entry["category_id"]) == (42, 90)
    assert entry["bbox"] == pytest.approx([100, 5, 99.99, 45])
    assert coco_mask.area(entry["segmentation"]) == result[1].mask.area
    assert [e["category_id"] for e in result.to_coco(1, {"cat": 3, "toothbrush": 0})] == [3, 0, 3]
    with pytest.raises(ObjdetError, match="toothbrush"):
        result.to_coco(1, {"cat": 3})


def test_coco_entries_carry_mask_scores():
    result = Result([[0, 0, 1, 1]], [0.5], [0], labels=["a"], width=2, height=2, mask_scores=[0.25])
    (entry,) = result.to_coco(1)
    assert (entry["score"], entry["mask_score"], entry["box_score"]) == (0.25, 0.25, 0.5)


def test_a_result_is_searched_by_name_id_or_detection(result):
    assert "cat" in result and 15 in result and result[1] in result
    assert "dog" not in result and 0 not in result and "cat" not in result[:0]
    assert [result.count(wanted) for wanted in ("cat", np.int64(79), result[2], "dog")] == [
        2,
        1,
        1,
        0,
    ]
    assert [result.index("toothbrush"), result.index("cat", 1), result.index(result[2])] == [
        1,
        2,
        2,
    ]
    with pytest.raises(ValueError, match="dog"):
        result.index("dog")


def test_a_file_that_was_written_over_is_not_drawn_on(tmp_path):
    Image.fromarray(GREY).save(path := tmp_path / "snapshot.png")
    result = made_result(BOXES, source=str(path))
    Image.fromarray(GREY).save(path, compress_level=0)
    with pytest.raises(ObjdetError, match="has changed"):
        result.draw()
    assert result.draw(path) == result.draw(GREY)


def test_a_custom_models_categories_count_from_one():
    result = made_result(BOXES, CLASSES, labels=[f"part {i}" for i in range(80)])
    for same in (result, Result.from_dict(result.to_dict())):
        assert [entry["category_id"] for entry in same.to_coco(1)] == [16, 80, 16]
        assert same[1].label == "part 79"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"box": [1, 2]}, "four numbers"),
        ({"box": [1, 2, None, 4]}, "finite"),
        ({"score": float("nan")}, "finite"),
        ({"class_id": -1}, "class_id"),
        ({"class_id": 10**12}, "class_id"),
        ({"label": "dog"}, "one label"),
        ({"score": "high"}, "not a row"),
        ({"mask": None}, "mask for each"),
        ({"mask": {"size": [1, 1], "counts": "1"}}, "size"),
    ],
)
def test_a_broken_detection_is_refused(result, change, cause):
    row = result.to_dict()
    row["detections"][0].update(change)
    with pytest.raises(ObjdetError, match=cause):
        Result.from_dict(row)


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"image": "b.jpg", "error": "cut short"}, "b.jpg.*cut short"), ({}, "no 'det"), ([], "row")],
)
def test_other_rows_are_refused(row, cause):
    with pytest.raises(ObjdetError, match=cause):
        Result.from_dict(row)


def test_repr_says_what_was_found():
    result = made_result(BOXES, CLASSES, source="a.jpg", masks=False)
    assert repr(result) == "<Result: 2 cat, 1 toothbrush in a.jpg (200 x 120)>"
    assert repr(result[0]) == "Detection('cat', score=0.988, box=(10.1, 20.5, 60.2, 90.0))"


def test_a_notebook_gets_a_picture_if_there_is_one(result):
    assert Image.open(io.BytesIO(result._repr_jpeg_())).size == (200, 120)
    assert made_result(BOXES)._repr_jpeg_() is None


def test_drawing_finds_its_file_after_a_change_of_folder(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relative = made_result(BOXES, CLASSES, source="a.png")
    monkeypatch.chdir(tmp_path.parent)
    assert relative.draw() == result.draw()


def test_drawing_needs_the_right_image():
    kept = made_result(BOXES, pixels=GREY)
    assert kept[:1].draw().size == (200, 120)
    with pytest.raises(ImageError, match=r"draw\(image\)"):
        kept.without_image().draw()
    with pytest.raises(ImageError, match="200 x 120"):
        kept.draw(GREY[:50])


def test_results_need_no_torch():
    code = "import sys, objdet.tiling, objdet.video; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
