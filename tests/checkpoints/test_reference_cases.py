"""Every zoo model against the recorded answers of its original implementation."""

import pytest
import torch

import objdet
from testkit.parity import assert_faithful
from testkit.seeded_models import PHOTOS, REFERENCE, recording, seeded_checkpoint

CASES = sorted(case.name for case in (REFERENCE / "cases").iterdir())


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    checkpoint = seeded_checkpoint(request.param, tmp_path_factory.mktemp("case"))
    yield request.param, checkpoint
    checkpoint.unlink()


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "torch"), ("cpu", "openvino"), pytest.param("cuda", "torch", marks=pytest.mark.cuda)],
)
def test_case(case, device, backend, monkeypatch):
    name, checkpoint = case
    if backend == "openvino":
        pytest.importorskip("openvino")
        # A file in the cache's place keeps gigabytes of converted models off the disk.
        monkeypatch.setenv("OBJDET_CACHE", str(checkpoint))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    expected = recording(name)
    options = {"device": device, "backend": backend, "precision": "fp32"}
    if "config" in expected:
        config = REFERENCE / "cases" / name / expected["config"]
        model = objdet.load(checkpoint, config=config, **options)
    else:
        model = objdet.load(name, weights=checkpoint, **options)
    min_score = expected["min_score"]
    pairs = [
        (photo["detections"], model.predict(PHOTOS[file], min_score=min_score))
        for file, photo in expected["photos"].items()
    ]
    assert_faithful(pairs, min_score)
