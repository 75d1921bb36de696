"""Counts, crops, a box's measures, frames, and results in pandas and pydantic."""

import json
import pickle

import numpy as np
import pytest
from PIL import Image
from pydantic import BaseModel, TypeAdapter, ValidationError

from objdet import Box, Detection, ImageError, Mask, ObjdetError, Result, score_folder
from testkit.scoring_support import StandIn, make_photos, make_video, read_rows
from tests.results.made_results import made_result

BOXES = [(10.123456, 20.5, 60.25, 90), (100, 5, 200, 50), (70, 60, 120, 120)]
PIXELS = np.random.default_rng(0).integers(0, 256, (120, 200, 3), np.uint8)


@pytest.fixture
def result():
    return made_result(BOXES, [16, 15, 15], pixels=PIXELS, mask_scores=[0.9, 0.5, 0.1])


def test_counts_come_most_frequent_first(result):
    assert list(result.counts.items()) == [("cat", 2), ("dog", 1)]
    assert result.counts["person"] == result[:0].counts.total() == 0


def test_a_box_has_measures():
    box = Box(10, 20, 40, 30)
    assert (box.width, box.height, box.area) == (30, 10, 300)
    assert box.center == box.centre == (25, 25)


def test_crops_hold_every_pixel_that_a_box_touches(result):
    first, second, _ = result.crops()
    assert np.array_equal(first, PIXELS[20:90, 10:61])
    assert np.array_equal(second, PIXELS[5:50, 100:200])
    assert np.array_equal(result.without_image().crops(PIXELS)[0], first)


def test_a_box_with_no_area_still_gets_a_picture():
    result = made_result([(200, 120, 200, 120), (5, 5, 5, 9)], pixels=PIXELS)
    assert [crop.size for crop in result.crops()] == [(1, 1), (1, 4)]
    assert not np.asarray(result.cutouts()[0])[..., 3].any()


def test_cutouts_are_transparent_outside_a_mask_that_overflows_its_box():
    y, x = np.mgrid[:120, :200]
    disc = (x - 50) ** 2 + (y - 60) ** 2 < 30**2
    size = {"width": 200, "height": 120, "pixels": PIXELS}
    result = Result([(25, 20, 90, 80)], [1], [0], labels="a", masks=[Mask.from_numpy(disc)], **size)
    (cutout,) = result.cutouts()
    assert np.array_equal(cutout, np.dstack([PIXELS, disc * 255])[20:80, 25:90])


def test_crops_say_what_they_lack(result):
    with pytest.raises(ImageError, match=r"call crops\(image\)"):
        result.without_image().crops()
    with pytest.raises(ImageError, match="200 x 120"):
        result.cutouts(PIXELS[1:])
    boxes_only = made_result(BOXES, masks=False, pixels=PIXELS)
    with pytest.raises(ObjdetError, match="need a model with masks"):
        boxes_only.cutouts()
    assert boxes_only[:0].cutouts() == made_result([]).crops() == []


def test_draw_passes_its_keywords_on(result):
    def changed(**keywords):
        return (np.asarray(result.draw(**keywords)) != PIXELS).any(axis=2).sum()

    assert changed(labels=False, line_width=1) < changed(labels=True, line_width=1)
    assert result.draw(line_width=1) != result.draw(line_width=5)


@pytest.mark.parametrize(("frame", "time"), [(0, 0.0), (7, 0.28)])
def test_a_frames_place_is_kept_and_compared(result, frame, time):
    framed = result.at_frame(frame, time)
    row = json.loads(json.dumps(framed.to_dict()))
    for same in (Result.from_dict(row), pickle.loads(pickle.dumps(framed)), framed[:]):
        assert (same.frame, same.time) == (frame, time)
        assert same == framed != result
    assert f"frame {frame}" in repr(framed)
    assert (result.frame, result.time, "frame" in result.to_dict()) == (None, None, False)


def test_a_later_page_is_not_drawn_on_the_first(result, tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "scan.tif")
    page = Result.from_dict(result.at_frame(2, 0).to_dict() | {"image": str(path)})
    with pytest.raises(ImageError, match=r"frame 2: call draw\(frame\)"):
        page.draw()


@pytest.mark.parametrize("types", [{}, {"dtype_backend": "numpy_nullable"}])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("masks", [True, False])
def test_from_dict_takes_the_rows_of_a_pandas_table(tmp_path, masks, suffix, types):
    pandas, *_ = map(pytest.importorskip, ["pandas", "pyarrow", "av"])
    photos = make_photos(tmp_path / "photos", "a.jpg")
    Image.new("RGB", (20, 10)).save(photos / "dark.png")
    (photos / "broken.jpg").touch()
    sources = [photos, make_video(photos / "clip.mp4", frames=2)]
    for name in {"r.jsonl", f"r.{suffix}"}:
        score_folder(StandIn(has_masks=masks, rescores=masks), sources, tmp_path / name)
    if suffix == "jsonl":
        table = pandas.read_json(tmp_path / "r.jsonl", lines=True, precise_float=True, **types)
    else:
        table = pandas.read_parquet(tmp_path / "r.parquet", **types)
    rows = read_rows(tmp_path / "r.jsonl")
    for row, (_, series), named in zip(rows, table.iterrows(), table.itertuples(), strict=True):
        if "error" in row:
            with pytest.raises(ObjdetError, match="the file is empty"):
                Result.from_dict(series)
        else:
            assert Result.from_dict(series) == Result.from_dict(named)
            assert json.dumps(Result.from_dict(series).to_dict()) == json.dumps(row)


class Answer(BaseModel):
    result: Result
    best: Detection | None = None
    masks: list[Mask] = []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("masks", [True, False])
def test_results_are_pydantic_fields(result, masks):
    result = result.at_frame(3, 0.1) if masks else made_result(BOXES, masks=False)
    answer = Answer(result=result, best=result[0], masks=result.masks or [])
    assert answer.result is result
    dumped = json.loads(answer.model_dump_json())
    assert dumped["result"] == result.to_dict()
    assert dumped["best"] == result.to_dict()["detections"][0]
    assert Answer.model_validate_json(answer.model_dump_json()) == answer
    assert Answer.model_validate(answer.model_dump()) == answer
    assert Answer(result=result).model_dump()["best"] is None


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_the_json_schema_describes_a_row(mode):
    described = Answer.model_json_schema(mode=mode)["$defs"]
    assert {"width", "height", "detections"} <= described["ResultRow"]["properties"].keys()
    assert described["DetectionRow"]["required"] == ["class_id", "label", "score", "box"]


@pytest.mark.parametrize("change", [{"box": [1, 2]}, {"mask": {"size": [1, 1], "counts": "!"}}])
def test_bad_data_is_a_validation_error(result, change):
    bad = result[0].to_dict() | change
    for kind, value in [(Detection, bad), (Result, result.to_dict() | {"detections": [bad]})]:
        with pytest.raises(ValidationError):
            TypeAdapter(kind).validate_python(value)
