import inspect
import json
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import typer
from PIL import Image

import objdet
from objdet import cli
from objdet.zoo.manifest import DEFAULT_MODEL, find_model
from testkit.scoring_support import StandIn, make_photos, make_video, read_rows, snapshot
from testkit.seeded_models import tiny_model
from tests.folders import ROOT

COMMANDS = typer.main.get_command(cli.app).commands
OBJDET = [sys.executable, "-m", "objdet"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    tiny_model().save(path)
    return str(path)


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(make_photos(tmp_path, "photos/a.jpg", "photos/day/b.png"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # The command line changes this for its process, which here is the tests'.
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)


@pytest.fixture
def run(capsys):
    def run(line):
        return cli.run(line.split()), *capsys.readouterr()

    return run


@pytest.fixture
def loads(monkeypatch):
    """Records each call of objdet.load, which gives the stand-in model."""
    calls = []

    def load(name, **options):
        calls.append((name, options))
        return StandIn()

    monkeypatch.setattr(objdet, "load", load, raising=False)
    return calls


def test_one_photo_twice(run, model):
    for _ in range(2):
        status, out, err = run(f"predict photos/a.jpg --model {model} --draw out")
        row = json.loads(out)
        assert (status, row["image"]) == (0, "a.jpg")
        assert "Scored 1 image " in err
        assert row["detections"][0]["label"] in err
        assert objdet.read_image("out/a.jpg").shape == (48, 64, 3)


def test_options_reach_the_model(run, model):
    options = "--min-score 0.01 --iou-threshold 0.2 --max-detections 4 --tile 64 --precision fp32"
    make_photos(Path(), "wide.png", size=(150, 100))
    label = tiny_model().labels[0]
    _, out, _ = run(f"predict wide.png -m {model} {options} --classes {label},2")
    expected = objdet.load(model, precision="fp32").predict(
        "wide.png", min_score=0.01, iou_threshold=0.2, max_detections=4, tile=64, classes=[0, 2]
    )
    assert len(expected) > 0
    assert json.loads(out) == expected.to_dict()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("nut=0.99,0=0.01,2=0.01", {"nut": 0.99, "bolt": 0.01, "washer": 0.01}),
        ("washer=0.9,0.01", {"bolt": 0.01, "nut": 0.01, "washer": 0.9}),
    ],
)
def test_thresholds_for_classes_and_merging_reach_the_model(run, model, typed, meant):
    options = f"--min-score {typed} --merge-classes --precision fp32"
    _, out, _ = run(f"predict photos/a.jpg -m {model} {options}")
    predict = partial(tiny_model().predict, "photos/a.jpg")
    expected = predict(min_score=meant, merge_classes=True)
    assert json.loads(out)["detections"] == expected.to_dict()["detections"]
    assert predict(merge_classes=True) != expected != predict(min_score=meant)


def test_a_class_named_by_a_digit_is_a_name(run, model):
    Path("digits.txt").write_text("1\n2\n0\n")
    _, out, _ = run(
        f"predict photos/a.jpg -m {model} --labels digits.txt --classes 1 --min-score 0"
    )
    assert {(d["label"], d["class_id"]) for d in json.loads(out)["detections"]} == {("1", 0)}


@pytest.mark.parametrize("command", ["predict", "eval"])
def test_every_option_of_load_and_predict_has_its_python_name(command):
    functions = (objdet.load, objdet.Detector.predict)
    names = {name for function in functions for name in inspect.signature(function).parameters}
    flags = {flag for parameter in COMMANDS[command].params for flag in parameter.opts}
    assert {f"--{name.replace('_', '-')}" for name in names - {"self", "image"}} <= flags


def test_load_gets_the_default_model_and_its_options(run, loads):
    run("predict photos --image-size 320 --device cpu --backend torch --calibration photos")
    ((name, options),) = loads
    assert name == DEFAULT_MODEL
    assert f"[default: {DEFAULT_MODEL}]" in " ".join(run("predict --help")[1].split())
    assert (options["image_size"], options["device"], options["backend"]) == (320, "cpu", "torch")
    assert options["calibration"] == Path("photos")
    assert Image.MAX_IMAGE_PIXELS == 10**9


def test_config_is_passed_on_as_text_and_weights_may_be_a_folder(run, loads):
    assert (
        run("predict photos --config defaults --weights photos --classes cat --classes dog")[0] == 0
    )
    assert (loads[0][1]["config"], loads[0][1]["weights"]) == ("defaults", Path("photos"))
    Path("photos/config.json").write_text("{}")
    assert (
        "also an input" in run("predict photos -m hf:photos -o photos/config.json --overwrite")[2]
    )


def test_the_summary_says_how_to_include_what_was_passed_over(run, loads):
    Path("photos/clip.mp4").write_bytes(b"")
    page = Image.new("RGB", (8, 8))
    page.save("photos/scan.tif", save_all=True, append_images=[page, page])
    status, _, err = run("predict photos")
    assert status == 0
    assert re.search(r'1 video, such as clip.mp4.*"FOLDER/\*\*/\*"', err)
    assert re.search("2 further pages.*--pages", err)
    assert run("predict photos --pages")[1].count("scan.tif") == 3


def test_failures_set_the_status_and_the_run_goes_on(run, loads):
    Path("photos/bad.jpg").write_bytes(b"")
    status, out, err = run("predict photos --output r.jsonl")
    assert (status, out, len(read_rows(Path("r.jsonl")))) == (1, "", 3)
    assert "objdet: bad.jpg: the file is empty" in err
    assert run("predict photos --output r.jsonl")[0] == 1
    status, out, err = run("predict photos/bad.jpg")
    assert (status, err) == (1, "objdet: bad.jpg: the file is empty\n")


def test_an_image_past_a_gigapixel_is_refused_undecoded(run, loads):
    Path("huge.pgm").write_bytes(b"P5 40000 30000 255\n")
    status, _, err = run("predict huge.pgm")
    assert status == 1
    assert "too large" in err


def test_video(run, loads):
    pytest.importorskip("av")
    make_video(Path("clip.mp4"), frames=7)
    assert run("predict clip.mp4 --output rows.jsonl --draw out --stride 3")[0] == 0
    assert [row["frame"] for row in read_rows(Path("rows.jsonl"))] == [0, 3, 6]
    assert len(list(objdet.read_frames("out/clip.mp4"))) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict", "SOURCE"),
        ("predikt photos", "predict"),
        ("predict gone.jpg", "gone.jpg: no such file"),
        ("predict photos --model detr_resnet5", "detr_resnet50"),
        ("predict photos --min-score 1.5", "from 0 to 1"),
        ("predict photos --min-score dog=2", "from 0 to 1"),
        ("predict photos --iou-threshold 2", "--iou-threshold must be a number from 0 to 1"),
        ("predict photos --min-score dog", "CLASS=NUMBER"),
        ("predict photos --min-score 0,5", "two thresholds"),
        ("predict photos --polygons --output r.csv", "polygons are for"),
        ("predict photos --min-score nan", "from 0 to 1"),
        ("predict photos --batch-size 0", "--batch-size"),
        ("predict photos --min_score 0.5", "--min-score"),
        ("predict photos --weights gone.pth", "gone.pth"),
        ("predict photos --output r.xlsx", "must end in .jsonl"),
        ("predict photos --output mine.json", "not a run that objdet wrote"),
        ("predict photos --output mine.json/r.csv", "mine.json"),
        ("predict photos --labels mine.json --output mine.json --overwrite", "also an input"),
        ("predict photos --draw photos", "would overwrite"),
        ("predict photos --draw mine.json", "not a folder"),
        ("predict photos --ray-workers 2", "needs ray"),
        ("predict photos -o a.csv -o a.json", "--output was given 2 times"),
        ("predict photos --min-score=0.1 --min-score 0.2", "--min-score was given 2"),
        ("predict photos --stride 2", "no video"),
        ("eval photos mine.json -m detr_resnet50 --model yolact_resnet50", "--model was given 2"),
        ("inspect mine.json --image-size 64 --image-size 96", "--image-size was given 2"),
        ("export detr_resnet50 a.onnx --max-detections 1 --max-detections 2", "given 2 times"),
        ("eval photos gone.json", "gone.json"),
        ("eval photos mine.json", "not a COCO annotation file"),
        ("download detr", "nearest names"),
        ("inspect mine.json", "mine.json"),
        ("export detr_resnet50 mine.json", "must end in .onnx"),
        ("export detr_resnet50 mine.onnx", "--overwrite"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_is_loaded(run, loads, line, message):
    for name in ("mine.json", "mine.onnx"):
        Path(name).write_text("{}")
    before = snapshot(Path())
    status, out, err = run(line)
    assert (status, out, err.count("\n"), loads) == (2, "", 1, [])
    assert message in err
    assert snapshot(Path()) == before


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--classes unicorn", "nearest"),
        ("--min-score unicorn=0.5", "nearest"),
        ("--device cuda:99", "cuda"),
        ("--precision fp8", "fp8"),
    ],
)
def test_what_the_model_refuses_gets_one_line(run, model, option, message):
    status, out, err = run(f"predict photos --model {model} {option} --output r.jsonl")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not Path("r.jsonl").exists()


def test_eval_prints_tables_or_json(run, loads):
    boxes = [{"image_id": 1, "category_id": id_, "bbox": [0, 0, 32, 24]} for id_ in (1, 2)]
    categories = [{"id": 1, "name": "dog"}, {"id": 2, "name": "fox"}]
    images = [{"id": 1, "file_name": "a.jpg"}]
    dataset = {"images": images, "categories": categories, "annotations": boxes}
    Path("instances.json").write_text(json.dumps(dataset))
    status, out, err = run("eval photos instances.json")
    assert status == 0
    assert re.search(r"^box +100\.00 ", out, re.M) and re.search(r"^dog +100\.00$", out, re.M)
    assert "fox" in err and "cat" in err
    assert json.loads(run("eval photos instances.json --json")[1])["box"]["ap"] > 99.9


def test_models_lists_the_zoo(run):
    names = [line.split()[0] for line in run("models")[1].splitlines()[1:]]
    assert names == [entry.name for entry in objdet.list_models()]


def test_download_prints_each_path(run, monkeypatch):
    monkeypatch.setattr("objdet.zoo.download.fetch", lambda entry: entry.source.filename)
    assert run("download")[1].split() == [find_model(DEFAULT_MODEL).source.filename]
    assert len(run("download yolact_resnet50 yolact_resnet101")[1].split()) == 2


def test_inspect(run, model):
    status, out, _ = run(f"inspect {model}")
    assert status == 0
    assert re.search(r"^architecture +Mask R-CNN", out, re.M)


def test_export(run, model):
    onnx = pytest.importorskip("onnx")
    assert run(f"export {model} out/tiny.onnx --max-detections 5")[0] == 0
    assert onnx.load("out/tiny.onnx").graph.output


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [("--help", {"torch", "numpy", "pydantic", "rich"}), ("predict gone.jpg", {"torch"})],
)
def test_quick_answers_import_nothing_heavy(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "objdet", *arguments.split()]
    imported = set(subprocess.run(command, capture_output=True, text=True).stderr.split())
    assert "typer" in imported
    assert not imported & unwanted


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_then_kill_then_the_same_command_finishes(run, model):
    names = [f"{number:03}.jpg" for number in range(100)]
    make_photos(Path("many"), *names)
    line = f"predict many --model {model} --output r.jsonl --batch-size 1 --max-detections 2"
    output = Path("r.jsonl")
    output.touch()
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        size = output.stat().st_size
        with subprocess.Popen(
            [*OBJDET, *line.split()],
            stderr=subprocess.PIPE,
            # A shell's background job, as this test may be, starts with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            while (
                process.poll() is None
                and sum(p.stat().st_size for p in Path().glob("r.jsonl")) <= size
            ):
                time.sleep(0.005)
            process.send_signal(number)
            assert b"Traceback" not in process.communicate()[1]
        assert process.returncode == status
    assert 2 <= output.read_bytes().count(b"\n") < len(names)
    assert run(line)[0] == 0
    assert sorted(row["image"] for row in read_rows(output)) == names


def test_the_reference_has_every_command_and_option():
    page = (ROOT / "docs/cli.md").read_text(encoding="utf-8")
    flags = {"--help", "--version"}
    for name, command in COMMANDS.items():
        assert f"## objdet {name}\n" in page
        flags |= {flag for option in command.params for flag in option.opts if "--" in flag}
    assert set(re.findall(r"--[a-z][a-z-]+", page)) == flags
