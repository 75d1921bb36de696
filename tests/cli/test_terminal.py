"""What a person sees, where standard output is a terminal."""

import re
import sys
from pathlib import Path

import pytest
from PIL import Image

import objdet
from objdet import cli
from testkit.scoring_support import StandIn, make_photos, make_video


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(make_photos(tmp_path, "photos/a.jpg", "photos/b.png"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    monkeypatch.setattr(objdet, "load", lambda *_, **__: StandIn(("cat", "小狗")), raising=False)

    def run(line):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        assert cli.run(line.split()) == 0
        return capsys.readouterr()

    return run


def test_one_photo_gets_a_table_and_the_place_of_its_drawing(run):
    out, err = run("predict photos/a.jpg --draw out")
    assert out.splitlines() == [
        "a.jpg (64 x 48)",
        "class  score  x1  y1  x2  y2  mask px",
        "小狗    0.15   0   0  32  24      768",
    ]
    assert f"The drawing is {Path('out/a.jpg')}\n" in err


def test_several_images_get_a_line_each(run):
    Image.new("RGB", (8, 8)).save("photos/dark.png")
    out, err = run("predict photos --draw out --yolo labels")
    assert out.splitlines() == ["a.jpg: 1 小狗", "b.png: 1 小狗", "dark.png: nothing found"]
    assert "The drawings are in out\nThe YOLO labels are in labels\n" in err
    assert run("predict photos -o r.csv").out == ""


def test_a_video_gets_a_line_for_each_frame(run):
    pytest.importorskip("av")
    make_video(Path("clip.mp4"), frames=2)
    assert run("predict clip.mp4").out.splitlines()[1] == "clip.mp4, frame 1 at 0.10 s: 1 小狗"


@pytest.mark.parametrize("columns", [52, 80, 200])
def test_the_zoo_fits_the_terminal(run, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    out, err = run("models")
    assert max(map(len, (out + err).splitlines())) <= columns
    assert re.search(r"^detr_resnet50 \(default\) +42\.0 +- +\d+", out, re.M)
    assert ("Apache-2.0" in out) == (columns >= 80)
    assert "seeded" not in out + err
    if columns >= 80:
        assert re.search(r"^dfine_nano .* transformers ", out, re.M)
