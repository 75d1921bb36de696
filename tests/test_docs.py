"""Every snippet in the docs, and every example, run as a user would run it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from objdet import Result
from objdet.zoo.download import cache_path
from objdet.zoo.manifest import find_model
from testkit.drawn_shapes import draw_split
from testkit.seeded_models import PHOTOS, REFERENCE, seeded_checkpoint
from tests.folders import ROOT
from tests.zoo.test_published_weights import published

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NO_EXTRA = re.compile(r"needs the '\w+' extra|No module named '(supervision|fastapi)'")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the snippets name. The cache holds seeded weights in place of YOLACT's."""
    published("detr_resnet50", backend="torch")
    folder = tmp_path_factory.mktemp("docs")
    cached = cache_path(find_model("yolact_resnet101"))
    cached.parent.mkdir(parents=True)
    seeded_checkpoint("yolact_resnet101", folder).rename(cached)
    seeded_checkpoint("yolact_resnet50", folder).rename(folder / "mine.pth")
    (folder / "names.txt").write_text("bolt\nnut\n")
    (folder / "output").mkdir()
    seeded_checkpoint("detectron2_custom_faster_rcnn", folder / "output")
    shutil.copy(REFERENCE / "cases/detectron2_custom_faster_rcnn/config.yaml", folder / "output")
    shutil.copy(PHOTOS["landscape.jpg"], folder / "street.jpg")
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in ("photos", "val2017"):
        shutil.copytree(REFERENCE / "photos", folder / name)
    dataset = {
        "images": [{"id": 1, "file_name": "landscape.jpg", "width": 600, "height": 400}],
        "categories": [{"id": 1, "name": "cup"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [171, 17, 240, 283]}],
    }
    (folder / "instances_val2017.json").write_text(json.dumps(dataset))
    for seed, split in enumerate(["train", "valid", "test"]):
        draw_split(folder / "shapes" / split, 2, seed)
    (folder / "clip.mp4").touch()
    if find_spec("av"):
        write_clip(folder / "clip.mp4")
    yield folder
    shutil.rmtree(cached.parent)
    shutil.rmtree(folder)


def write_clip(path):
    import av

    pixels = np.asarray(Image.open(PHOTOS["landscape.jpg"]))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=10, width=600, height=400)
        for frame in [*(av.VideoFrame.from_ndarray(pixels) for _ in range(6)), None]:
            container.mux(stream.encode(frame))


@pytest.fixture
def run(files, tmp_path):
    folder = shutil.copytree(files, tmp_path / "work", copy_function=os.link)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONWARNINGS": "default"}

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
        )
        if done.returncode and (missing := NO_EXTRA.search(done.stderr)):
            pytest.skip(missing[0])
        assert done.returncode == 0, done.stderr
        assert not re.search(r"(Deprecation|Future)Warning", done.stderr), done.stderr
        return done.stdout

    yield run
    shutil.rmtree(folder)


def blocks(page, language):
    # Training gets the time for one step.
    text = re.sub(r"(minutes[= ])\d+", r"\g<1>0.001", page.read_text(encoding="utf-8"))
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_snippets(page, run):
    assert run("-c", "\n".join([*blocks(page, "python"), "print('reached')"])).endswith("reached\n")


@pages_with("sh")
def test_shell_snippets(page, run):
    lines = "".join(blocks(page, "sh")).splitlines()
    for command in (shlex.split(part) for line in lines for part in line.split("&&")):
        # Installing and testing are what brought this test to run.
        if command[0] not in ("pip", "pytest"):
            assert command[0] == "objdet"
            run("-m", *command)


@pages_with("json")
def test_json_snippets(page):
    for block in blocks(page, "json"):
        assert all(json.loads(value) for value in re.split(r"\n(?={)", block))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    ("example", "arguments"),
    [
        ("quickstart.py", []),
        ("folder.py", []),
        ("own_checkpoint.py", ["output/model_final.pth"]),
        ("ray_pipeline.py", []),
        ("tiles.py", []),
        ("train.py", ["shapes", "0.001"]),
        ("video.py", ["clip.mp4"]),
    ],
)
def test_examples(example, arguments, run):
    """test_export.py runs the one for ONNX."""
    assert run(f"examples/{example}", *arguments)


def test_the_counting_example_counts_the_cup(run):
    assert "1 cup to the right" in run("examples/count_crossings.py")


def test_the_web_service_example_answers_with_a_row(run):
    client = """
from fastapi.testclient import TestClient
from examples.web_service import app
client = TestClient(app)
for content in (open("examples/coffee.jpg", "rb").read(), b"not an image"):
    print(client.post("/detect", files={"image": content}).text)
print(client.get("/openapi.json").text)
"""
    found, refused, schema = map(json.loads, run("-c", client).splitlines())
    assert "cup" in Result.from_dict(found)
    assert "cannot read the image" in refused["detail"]
    assert "DetectionRow" in schema["components"]["schemas"]
