"""Folder runs on awkward mounts, among awkward files, and while files change under them."""

import errno
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import Image

from objdet import ObjdetError, score_folder
from objdet.runtime.target import Target
from testkit.scoring_support import (
    StandIn,
    in_child,
    make_photos,
    never_loaded,
    posix_only,
    read_rows,
)
from testkit.seeded_models import tiny_model
from tests.folders import SAMPLES

NAMES = ["a.jpg", "b.jpg", "day/c.jpg", "day/d.jpg", "e.jpg"]


@dataclass
class Disturbed(StandIn):
    """Calls `disturb` once it has read the image called `at`."""

    at: str = ""
    disturb: object = None

    def predict(self, image):
        result = super().predict(image)
        if image.name == self.at:
            self.disturb()
        return result


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos", *NAMES)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out/r.jsonl"


def keys(path):
    return sorted(row["image"] for row in read_rows(path))


def test_an_image_replaced_before_its_row_is_written_is_scored_again(photos, output):
    model = Disturbed(at="a.jpg", disturb=lambda: shutil.copy(photos / "e.jpg", photos / "a.jpg"))
    score_folder(model, photos, output)
    assert score_folder(StandIn(), photos, output).scored == 1
    rows = {row["image"]: row["detections"] for row in read_rows(output)}
    assert rows["a.jpg"] == rows["e.jpg"]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_change_that_keeps_the_size_start_and_time_is_noticed(tmp_path, output, name):
    path, picture = tmp_path / name, Image.new("RGB", (200, 200), "grey")
    picture.save(path, compress_level=0)
    score_folder(StandIn(), path, output)
    os.utime(path, (1e9, 1e9))
    assert score_folder(StandIn(), path, output).scored == 0
    before = path.read_bytes()
    picture.paste("white", (0, 190, 200, 200))
    picture.save(path, compress_level=0)
    os.utime(path, (1e9, 1e9))
    assert (path.stat().st_size, path.read_bytes()[:65536]) == (len(before), before[:65536])
    assert score_folder(StandIn(), path, output).scored == 1


def test_the_row_of_a_spoilt_image_is_reported_as_stale(photos, output):
    score_folder(StandIn(), photos, output)
    (photos / "b.jpg").write_bytes(b"")
    ((image, error),) = score_folder(StandIn(), photos, output).failures
    assert image == "b.jpg" and "earlier file" in error


@pytest.mark.parametrize("at", ["day/c.jpg", "e.jpg"])
@pytest.mark.parametrize(
    ("name", "moved"), [("r.jsonl", "r.jsonl"), ("r.csv", "r.csv.rows.jsonl"), ("r.jsonl", "")]
)
def test_an_output_that_moves_stops_the_run_until_it_is_back(photos, tmp_path, name, moved, at):
    output, place, away = tmp_path / "out" / name, tmp_path / "out" / moved, tmp_path / "away"
    model = Disturbed(at=Path(at).name, disturb=lambda: place.rename(away))
    with pytest.raises(ObjdetError, match="moved, deleted or changed during the run"):
        score_folder(model, photos, output)
    assert not place.exists()
    away.rename(place)
    summary = score_folder(StandIn(), photos, output)
    assert summary.resumed >= 2 and summary.scored + summary.resumed == 5


def test_an_output_that_is_emptied_stops_the_run(photos, output):
    with pytest.raises(ObjdetError, match="changed during the run"):
        score_folder(Disturbed(at="e.jpg", disturb=lambda: output.write_text("")), photos, output)


@pytest.mark.parametrize("option", ["draw", "yolo"])
def test_a_folder_of_drawings_or_labels_that_moves_stops_the_run(photos, tmp_path, option):
    folder = tmp_path / "made"
    model = Disturbed(at="e.jpg", disturb=lambda: folder.rename(tmp_path / "away"))
    with pytest.raises(ObjdetError, match="moved or deleted during the run"):
        score_folder(model, photos, None, **{option: folder})


def test_a_last_row_without_its_line_break_is_kept(photos, output):
    score_folder(StandIn(), photos, output)
    output.write_bytes((whole := output.read_bytes()).rstrip())
    assert score_folder(StandIn(), photos, output).scored == 0
    assert output.read_bytes() == whole


@posix_only
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_mount_without_flock_still_takes_one_run_at_a_time(photos, output, monkeypatch, code):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    def start_another():
        with pytest.raises(ObjdetError, match="another run is writing"):
            score_folder(never_loaded, photos, output)

    monkeypatch.setattr("fcntl.flock", flock)
    killed = Disturbed(at="c.jpg", disturb=lambda: os._exit(9))
    assert in_child(lambda: score_folder(killed, photos, output)) == 9
    summary = score_folder(Disturbed(at="e.jpg", disturb=start_another), photos, output)
    assert (summary.resumed, summary.scored) == (2, 3)


@posix_only
def test_a_named_pipe_gets_an_error_row(photos, output):
    os.mkfifo(photos / "pipe.jpg")
    for _ in range(2):
        summary = score_folder(StandIn(), photos, output, draw=output.parent / "drawn")
        assert [failure.image for failure in summary.failures] == ["pipe.jpg"]
    assert keys(output) == [*NAMES, "pipe.jpg"]


def test_an_image_too_big_for_memory_gets_an_error_row(photos, output, monkeypatch):
    make_photos(photos, "big.png", size=(99, 99))
    load = Image.Image.load

    def load_small(image):
        if image.width == 99:
            raise MemoryError
        return load(image)

    monkeypatch.setattr(Image.Image, "load", load_small)
    for _ in range(2):
        ((image, error),) = score_folder(tiny_model(), photos, output).failures
        assert image == "big.png" and "memory" in error
    assert len(keys(output)) == 6


class TestUnreadableFolder:
    @pytest.fixture(autouse=True)
    def _forbid(self, photos, monkeypatch):
        """Without chmod, which does not stop root."""
        scandir = os.scandir

        def guarded(path):
            if path in (photos / "day", str(photos / "day")):
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return scandir(path)

        monkeypatch.setattr(os, "scandir", guarded)

    @pytest.mark.parametrize("pattern", ["", "*", "**/*.jpg", "**"])
    def test_it_has_an_error_row_until_it_opens(self, photos, output, monkeypatch, pattern):
        for _ in range(2):
            summary = score_folder(StandIn(), photos / pattern, output)
            assert [failure.image for failure in summary.failures] == ["day"]
            assert keys(output) == ["a.jpg", "b.jpg", "day", "e.jpg"]
        monkeypatch.undo()
        assert not score_folder(StandIn(), photos / pattern, output).failures
        assert keys(output) == NAMES

    def test_predict_many_hands_it_to_on_error(self, photos):
        failed = []
        results = tiny_model().predict_many(photos, on_error=lambda path, _: failed.append(path))
        assert (len(list(results)), failed) == (3, [photos / "day"])


class TestPrecision:
    def run(self, photos, output, asked, chosen):
        model = StandIn(precision=chosen, requested=Target(precision=asked))
        return score_folder(model, photos, output)

    def test_auto_resumes_where_it_chooses_otherwise(self, photos, output):
        self.run(photos, output, "auto", "bf16")
        assert self.run(photos, output, "bf16", "bf16").resumed == 5
        assert self.run(photos, output, "auto", "fp32").resumed == 5
        assert self.run(photos, output, "auto", "fp16").resumed == 5
        with pytest.raises(ObjdetError, match="precision=auto, not bf16"):
            self.run(photos, output, "bf16", "bf16")

    @pytest.mark.parametrize(("first", "second"), [("fp32", "auto"), ("auto", "bf16")])
    def test_a_precision_that_was_asked_for_is_held_to(self, photos, output, first, second):
        self.run(photos, output, first, "fp32")
        with pytest.raises(ObjdetError, match="precision=fp32, not bf16"):
            self.run(photos, output, second, "bf16")

    def test_auto_resumes_a_run_of_the_first_release(self, tmp_path):
        sample = shutil.copytree(SAMPLES / "results_v1", tmp_path / "s")
        assert self.run(sample / "photos", sample / "r.jsonl", "auto", "bf16").resumed == 1
