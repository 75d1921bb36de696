"""Every reference case against the recorded answers of its original implementation."""

import json

import pytest
import torch

import objdet
from testkit.parity import assert_faithful
from testkit.reference.yolo_file import YOLO_CASES, case_entries, save_pickled
from testkit.seeded_models import PHOTOS, REFERENCE, recording, seeded_checkpoint

CASES = sorted(case.name for case in (REFERENCE / "cases").iterdir())


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    checkpoint = seeded_checkpoint(request.param, tmp_path_factory.mktemp("case"))
    yield request.param, checkpoint
    checkpoint.unlink()


@pytest.fixture(
    params=[
        ("cpu", "torch"),
        ("cpu", "openvino"),
        pytest.param(("cuda", "torch"), marks=pytest.mark.cuda),
    ],
    ids="-".join,
)
def options(request, tmp_path, monkeypatch):
    device, backend = request.param
    if backend == "openvino":
        pytest.importorskip("openvino")
        # A file in the cache's place keeps gigabytes of converted models off the disk.
        (tmp_path / "cache").touch()
        monkeypatch.setenv("OBJDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return {"device": device, "backend": backend, "precision": "fp32"}


def assert_as_recorded(model, expected):
    min_score = expected["min_score"]
    pairs = [
        (photo["detections"], model.predict(PHOTOS[file], min_score=min_score))
        for file, photo in expected["photos"].items()
    ]
    assert_faithful(pairs, min_score)


def test_case(case, options):
    name, checkpoint = case
    expected = recording(name)
    if "config" in expected:
        config = REFERENCE / "cases" / name / expected["config"]
        model = objdet.load(checkpoint, config=config, **options)
    else:
        model = objdet.load(name, weights=checkpoint, **options)
    assert_as_recorded(model, expected)


@pytest.mark.parametrize(
    "path", sorted(YOLO_CASES.glob("*/expected*.json")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_ultralytics_case(path, options, tmp_path):
    entries = case_entries(path.parent.name)
    if path.stem == "expected_one_to_one":
        # Fusing can leave a file with only the other head.
        head = list(entries["model"].model.children())[-1]
        head.cv2 = head.cv3 = head.cv4 = None
    model = objdet.load(save_pickled(entries, tmp_path / "best.pt"), **options)
    assert_as_recorded(model, json.loads(path.read_text(encoding="utf-8")))
