import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from objdet import ObjdetError, Result, read_image, score_folder
from objdet.results import coco
from testkit.scoring_support import StandIn, make_photos, never_loaded, read_rows, snapshot
from tests.folders import SAMPLES

SAMPLE = SAMPLES / "results_v1"


@pytest.fixture
def photos(tmp_path):
    """Two photos with an object each, one with none, and a broken one."""
    folder = make_photos(tmp_path / "photos", "=1+1.jpg", "day/é, 2.png")
    Image.new("RGB", (20, 10)).save(folder / "dark.png")
    (folder / "broken.jpg").write_bytes(b"")
    return folder


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_coco_loads_in_pycocotools_as_a_dataset_and_as_results(photos, tmp_path):
    score_folder(StandIn(), photos, output := tmp_path / "r.json")
    dataset = COCO(output)
    names = {image["file_name"] for image in dataset.imgs.values()}
    assert names == {"=1+1.jpg", "day/é, 2.png", "dark.png"}
    assert [error["image"] for error in dataset.dataset["errors"]] == ["broken.jpg"]
    assert len(dataset.loadRes(dataset.dataset["annotations"]).anns) == 2
    for annotation in dataset.anns.values():
        assert dataset.cats[annotation["category_id"]]["name"] == "dog"
        assert annotation["bbox"] == [0, 0, 32, 24]
        assert dataset.annToMask(annotation).sum() == annotation["area"] == 32 * 24


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["000139.jpg", "000285.jpg"], [139, 285]),
        (["a/7.jpg", "b/7.jpg"], [1, 2]),
        (["a.jpg", "z/9.jpg"], [1_000_000_001, 9]),
    ],
)
def test_coco_keeps_cocos_own_ids_where_they_are_unique(tmp_path, names, ids):
    photos = make_photos(tmp_path / "photos", *names)
    labels = coco.LABELS
    score_folder(StandIn(labels), photos, output := tmp_path / "r.json", batch_size=1)
    dataset = json.loads(output.read_text())
    assert [annotation["image_id"] for annotation in dataset["annotations"]] == ids
    assert dataset["categories"][-1] == {"id": 90, "name": "toothbrush"}


@pytest.mark.parametrize("names", [["000139.jpg", "000285.jpg"], ["b.jpg", "c.jpg"]])
def test_coco_ids_never_change(tmp_path, names):
    photos, output = make_photos(tmp_path / "photos", *names), tmp_path / "r.json"

    def ids():
        score_folder(StandIn(), photos, output)
        images = json.loads(output.read_text())["images"]
        assert len({image["id"] for image in images}) == len(images)
        return {image["file_name"]: image["id"] for image in images}

    before = ids()
    for added in ("cover.jpg", f"copy/{names[0]}", "1.jpg", "a.jpg"):
        make_photos(photos, added, names[0] if added == "a.jpg" else added)
        after = ids()
        assert after.items() > before.items()
        before = after
    assert (before["1.jpg"] == 1) == (names[0] == "000139.jpg")


@pytest.mark.parametrize("rescores", [False, True])
def test_the_coco_output_holds_what_to_coco_gives(tmp_path, rescores):
    photos = make_photos(tmp_path / "photos", "7.jpg")
    score_folder(model := StandIn(rescores=rescores), photos, output := tmp_path / "r.json")
    (annotation,) = json.loads(output.read_text())["annotations"]
    (entry,) = model.predict(photos / "7.jpg").to_coco(7)
    assert annotation == entry | {"id": 1, "area": 32 * 24, "iscrowd": 0}


def test_csv_has_every_image_and_no_formula(photos, tmp_path):
    score_folder(StandIn(labels=("cat", "@dog")), photos, output := tmp_path / "r.csv")
    lines = {line["image"]: line for line in read_csv(output)}
    assert lines.keys() == {"'=1+1.jpg", "day/é, 2.png", "dark.png", "broken.jpg"}
    found = lines["day/é, 2.png"]
    assert (found["label"], found["x2"], found["width"]) == ("'@dog", "32.0", "64")
    assert json.loads(found["mask"])["size"] == [48, 64]
    assert (lines["dark.png"]["label"], lines["dark.png"]["error"]) == ("", "")
    assert lines["broken.jpg"]["error"] == "the file is empty"


def test_parquet_holds_the_same_rows_as_json_lines(photos, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    for name in ("r.jsonl", "r.parquet"):
        score_folder(StandIn(rescores=True), photos, tmp_path / name)
    table = parquet.read_table(tmp_path / "r.parquet")
    rows = [{k: v for k, v in row.items() if v is not None} for row in table.to_pylist()]
    assert rows == read_rows(tmp_path / "r.jsonl")
    assert table.schema.metadata[b"objdet_format"] == b"1"


@pytest.mark.parametrize("suffix", [".json", ".csv", ".parquet"])
def test_every_format_resumes(photos, tmp_path, suffix):
    if suffix == ".parquet":
        pytest.importorskip("pyarrow")
    clean, output = tmp_path / f"clean{suffix}", tmp_path / f"r{suffix}"
    score_folder(StandIn(), photos, clean)
    with pytest.raises(KeyboardInterrupt):
        score_folder(StandIn(limit=2), photos, output)
    assert score_folder(StandIn(), photos, output).resumed == 1
    assert output.read_bytes() == clean.read_bytes()
    output.unlink()
    assert score_folder(StandIn(), photos, output).scored == 0
    assert output.read_bytes() == clean.read_bytes()


def test_an_edited_output_is_not_replaced(photos, tmp_path):
    score_folder(StandIn(), photos, output := tmp_path / "r.csv")
    output.write_bytes(edited := output.read_bytes().replace(b"dog", b"fox"))
    with pytest.raises(ObjdetError, match="has changed since"):
        score_folder(never_loaded, photos, output)
    assert output.read_bytes() == edited


def test_an_output_without_its_rows_is_not_replaced(photos, tmp_path):
    score_folder(StandIn(), photos, output := tmp_path / "r.csv")
    (tmp_path / "r.csv.rows.jsonl").unlink()
    with pytest.raises(ObjdetError, match="cannot be resumed without"):
        score_folder(never_loaded, photos, output)


class TestFormatVersion1:
    """tests/samples/results_v1 was written by the first release. Never regenerate it."""

    @pytest.fixture
    def sample(self, tmp_path):
        return shutil.copytree(SAMPLE, tmp_path / "sample")

    def run(self, sample, name):
        folders = {"draw": sample / "drawn", "yolo": sample / "labels"}
        return score_folder(StandIn(rescores=True), sample / "photos", sample / name, **folders)

    def test_rows_read_back(self):
        (found,) = Result.from_dict(read_rows(SAMPLE / "r.jsonl")[-1])
        assert (found.label, found.box, found.mask.area) == ("dog", (0, 0, 8, 6), 48)

    @pytest.mark.parametrize("name", ["r.jsonl", "r.csv", "r.json"])
    def test_a_finished_run_is_recognised_and_written_the_same(self, sample, name):
        summary = self.run(sample, name)
        assert (summary.scored, summary.resumed, summary.kept_labels) == (0, 1, ())
        written = (sample / name).read_bytes()
        if name == "r.json":  # Its annotations gain a key, which repeats their `score`.
            (annotation,) = json.loads(written)["annotations"]
            written = written.replace(b', "mask_score": %r' % annotation["score"], b"")
        assert written == (SAMPLE / name).read_bytes()
        assert snapshot(sample / "drawn") == snapshot(SAMPLE / "drawn")

    def test_it_takes_in_a_new_image(self, sample):
        make_photos(sample / "photos", "new.png")
        assert self.run(sample, "r.csv").scored == 1
        assert read_csv(sample / "r.csv")[:-1] == read_csv(SAMPLE / "r.csv")


class TestDrawings:
    def test_the_tree_is_mirrored_and_equal_stems_stay_apart(self, tmp_path):
        photos = make_photos(tmp_path / "photos", "a.jpg", "a.png", "a.gif", "day/a.webp")
        score_folder(StandIn(), photos, None, draw=tmp_path / "drawn")
        names = {name for name in snapshot(tmp_path / "drawn") if not name.startswith(".")}
        assert names == {"a.jpg", "a.png", "a.gif.jpg", str(Path("day/a.webp"))}
        expected = StandIn().predict(photos / "a.png").draw(photos / "a.png")
        assert np.array_equal(read_image(tmp_path / "drawn/a.png"), expected)

    def test_its_own_drawings_are_brought_up_to_date(self, photos, tmp_path):
        drawing = tmp_path / "drawn/=1+1.jpg"
        score_folder(StandIn(), photos, None, draw=drawing.parent)
        first = drawing.read_bytes()
        score_folder(StandIn(has_masks=False), photos, None, draw=drawing.parent)
        assert drawing.read_bytes() != first
        score_folder(StandIn(), photos, None, draw=drawing.parent)
        assert drawing.read_bytes() == first

    def test_a_new_picture_with_the_same_row_is_drawn_again(self, tmp_path):
        for grey in (0, 2):
            Image.new("L", (8, 8), grey).save(tmp_path / "dark.png")
            score_folder(StandIn(), tmp_path / "dark.png", None, draw=tmp_path / "drawn")
            assert read_image(tmp_path / "drawn/dark.png").max() == grey

    def test_a_finished_run_is_drawn_without_scoring(self, photos, tmp_path):
        score_folder(StandIn(), photos, tmp_path / "r.jsonl")
        score_folder(model := StandIn(), photos, tmp_path / "r.jsonl", draw=tmp_path / "drawn")
        assert not model.seen
        assert (tmp_path / "drawn/day/é, 2.png").exists()

    def test_drawings_inside_the_source_are_never_scored(self, photos):
        for draw in (photos / "drawn", photos / "drawn", photos / "more", None):
            assert score_folder(StandIn(), photos, None, draw=draw).scored == 3
        make_photos(photos, "drawn/mine.jpg")
        assert score_folder(StandIn(), photos, None, draw=photos / "drawn").scored == 4
        assert score_folder(StandIn(), photos / "more", None).scored == 3

    @pytest.mark.parametrize("target", ["photos", "link", "others", "photos/day"])
    def test_no_photo_is_overwritten(self, photos, tmp_path, target):
        (tmp_path / "link").symlink_to(photos)
        make_photos(tmp_path, "others/dark.png", "photos/day/dark.png")
        before = snapshot(tmp_path)
        with pytest.raises(ObjdetError, match="would overwrite"):
            score_folder(never_loaded, photos, None, draw=tmp_path / target, overwrite=True)
        assert snapshot(tmp_path) == before

    def test_another_photo_of_the_same_name_keeps_its_drawing_and_labels(self, tmp_path):
        make_photos(tmp_path, "day1/a.jpg", "day2/a.jpg")
        for option in ("draw", "yolo"):
            score_folder(StandIn(), tmp_path / "day1", None, **{option: tmp_path / "out"})
            with pytest.raises(ObjdetError, match="choose another folder"):
                score_folder(never_loaded, tmp_path / "day2", None, **{option: tmp_path / "out"})

    def test_a_drawing_that_was_edited_far_from_its_start_is_kept(self, tmp_path):
        photos = make_photos(tmp_path / "photos", "a.bmp", size=(200, 200))
        score_folder(StandIn(), photos, None, draw=tmp_path / "drawn")
        drawing = tmp_path / "drawn/a.bmp"
        drawing.write_bytes(drawing.read_bytes()[:-4] + b"edit")
        with pytest.raises(ObjdetError, match="would overwrite"):
            score_folder(never_loaded, photos, None, draw=drawing.parent)

    def test_two_images_cannot_share_a_drawing(self, tmp_path):
        photos = make_photos(tmp_path / "photos", "a.gif", "a.gif.jpg")
        with pytest.raises(ObjdetError, match="would have one drawing"):
            score_folder(never_loaded, photos, None, draw=tmp_path / "drawn")


class TestYoloLabels:
    def test_boxes_are_normalised_and_an_empty_image_gets_an_empty_file(self, photos, tmp_path):
        score_folder(StandIn(), photos, None, yolo=tmp_path / "labels")
        files = snapshot(tmp_path / "labels")
        assert files["=1+1.txt"] == b"1 0.250000 0.250000 0.500000 0.500000\n"
        assert (files["dark.txt"], files["classes.txt"]) == (b"", b"cat\ndog\n")
        assert "broken.txt" not in files

    def test_corrected_and_foreign_labels_are_kept(self, photos):
        (photos / "dark.txt").write_text("0 0.5 0.5 0.1 0.1\n")
        score_folder(StandIn(), photos, None, yolo=photos)
        corrected = photos / "=1+1.txt"
        corrected.write_text("0" + corrected.read_text()[1:])
        before = snapshot(photos)
        summary = score_folder(StandIn(), photos, None, yolo=photos, overwrite=True)
        assert summary.kept_labels == ("=1+1.txt", "dark.txt")
        assert snapshot(photos) == before

    @pytest.mark.parametrize("names", [("a.jpg", "a.png"), ("classes.jpg",)])
    def test_two_files_cannot_share_a_label_file(self, tmp_path, names):
        photos = make_photos(tmp_path / "photos", *names)
        with pytest.raises(ObjdetError, match="would share the label file"):
            score_folder(never_loaded, photos, None, yolo=tmp_path / "labels")

    def test_a_folder_with_other_classes_is_refused(self, photos, tmp_path):
        score_folder(StandIn(), photos, None, yolo=tmp_path / "labels")
        with pytest.raises(ObjdetError, match="lists other classes"):
            score_folder(StandIn(labels=("dog", "cat")), photos, None, yolo=tmp_path / "labels")
