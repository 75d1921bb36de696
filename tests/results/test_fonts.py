"""Names in any script. The tests bring their own fonts, whose letters are bars of known widths."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, features

from tests.folders import ROOT
from tests.results.made_results import made_result

NAMES = {
    "Chinese": "汽车", "Japanese": "ねこ", "Korean": "자동차", "Thai": "แมว", "Hindi": "घर",
    "Arabic": "دار", "Cyrillic": "кот",
}  # fmt: skip
DRAW_NAMES = """
import json, sys
import numpy as np
from tests.results.test_fonts import label_of
folder, names = sys.argv[1], json.loads(sys.argv[2])
np.savez(f"{folder}/labels.npz", *map(label_of, names))
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="font folders are set through XDG")


def label_of(name, **options):
    result = made_result([(0, 200, 900, 900)], [0], size=(1000, 1000), masks=False, labels=[name])
    return np.asarray(result.draw(Image.new("RGB", (1000, 1000)), **options))[:200]


def write_font(path, characters, bar_width):
    builder = pytest.importorskip("fontTools.fontBuilder").FontBuilder(1000)
    pen = pytest.importorskip("fontTools.pens.ttGlyphPen").TTGlyphPen(None)
    empty = pen.glyph()
    pen.moveTo((0, 0))
    for corner in [(0, 700), (bar_width, 700), (bar_width, 0)]:
        pen.lineTo(corner)
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "bar"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "bar"))
    builder.setupGlyf({".notdef": empty, "bar": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (500, 0), "bar": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    path.parent.mkdir(parents=True, exist_ok=True)
    builder.save(path)
    return path


def bars(label):
    """The widths of the test fonts' letters from left to right, in tenths of the 30 px text."""
    is_tall = np.count_nonzero((label > 250).all(axis=2), axis=0) >= 20
    (edges,) = np.diff(is_tall).nonzero()
    return [round(width / 3) for width in edges[1::2] - edges[::2] if width > 4]


def draw_with_fonts_of(folder, names):
    """Each name's label and the warnings, where only the fonts in `folder` are installed."""
    places = dict.fromkeys(["HOME", "XDG_DATA_HOME", "XDG_DATA_DIRS"], str(folder))
    process = subprocess.run(
        [sys.executable, "-c", DRAW_NAMES, folder, json.dumps(names)],
        env=os.environ | places | {"PYTHONPATH": os.pathsep.join(sys.path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    with np.load(folder / "labels.npz") as labels:
        return list(labels.values()), process.stderr


@on_linux
def test_each_script_finds_the_font_that_has_it(tmp_path):
    for tenths, (language, name) in enumerate(NAMES.items(), start=2):
        write_font(tmp_path / f"fonts/some/{language}.TTF", name, 100 * tenths)
    (tmp_path / "fonts/DejaVuSans.ttf").write_text("damaged")
    mixed = ["汽 a 자ม", "دار 汽 к"]
    labels, warnings = draw_with_fonts_of(tmp_path, [*NAMES.values(), *mixed])
    alone = [[tenths] * len(name) for tenths, name in enumerate(NAMES.values(), start=2)]
    assert list(map(bars, labels)) == [*alone, [2, 4, 5], [2, 8, 7, 7, 7]]
    assert "no installed font" not in warnings
    assert ("FriBiDi" in warnings) != features.check_feature("raqm")


@on_linux
def test_without_a_font_the_class_id_stands_in_and_a_warning_names_one(tmp_path):
    labels, warnings = draw_with_fonts_of(tmp_path, [*NAMES.values(), "red 汽车"])
    assert all(np.array_equal(label, label_of("#0")) for label in labels[:-1])
    assert np.array_equal(labels[-1], label_of("red #0"))
    assert warnings.count("fonts-noto-cjk") == 1
    assert all(f"Noto Sans {script}" in warnings for script in ("Thai", "Devanagari", "Arabic"))


def test_a_chosen_font_sets_what_it_has(tmp_path):
    font = write_font(tmp_path / "mine.otf", "猫ab", 600)
    assert bars(label_of("猫 a-b", font=font)) == [6, 6, 6]
    assert bars(label_of("cab ab", font=str(font))) == [6, 6]  # A word keeps to one font.


def test_an_accent_is_drawn_alike_however_it_is_encoded():
    assert np.array_equal(label_of("cre\u0300me"), label_of("cr\u00e8me"))


def test_ascii_names_look_for_no_fonts():
    program = """
import sys
from tests.results.test_fonts import label_of
listed = []
sys.addaudithook(lambda event, args: event == "os.scandir" and listed.append(args))
assert label_of("cat").any() and not listed, listed
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
