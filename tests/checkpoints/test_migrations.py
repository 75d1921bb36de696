"""Models that earlier releases saved, against the results that those releases gave.

The samples were each written once. Later releases must open them as they are: never regenerate one.
"""

import hashlib
import json
import struct

import pytest
from pycocotools import mask as coco_mask

import objdet
from objdet.checkpoints.migrations import key_as_version_1, spec_from_version_1
from objdet.specs import ModelSpec
from testkit.seeded_models import PHOTOS, seeded_parts
from tests.checkpoints.support import ON_CPU
from tests.folders import SAMPLES

VERSION_1 = SAMPLES / "saved_v1"
# Every family of objdet 0.1.0.
FAMILIES = {
    "detr": "detr_resnet50",
    "rcnn": "mask_rcnn_resnet50_v2_torchvision",
    "retinanet": "retinanet_resnet50_mmdet",
    "ssd": "ssd300_vgg16_mmdet",
    "transformers": "transformers",
    "yolact": "yolact_plus_resnet50",
    "yolov2": "yolov2_darknet19",
}


def rebuild(header, path):
    """Write a file too large to keep, from its safetensors header and the seeded weights."""
    entries = json.loads(header)
    description = json.loads(entries.pop("__metadata__")["objdet"])
    spec = ModelSpec.model_validate(spec_from_version_1(description["spec"]))
    weights = seeded_parts("tiny", spec).weights
    weights = {key_as_version_1(key, spec.network.family): weights[key] for key in weights}
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for key in sorted(entries, key=lambda key: entries[key]["data_offsets"]):
            file.write(weights[key].numpy().tobytes())
    return path


def assert_as_recorded(path, recording):
    """Equal, but for the rounding of another CPU's kernels."""
    recorded = json.loads(recording.read_text(encoding="utf-8"))
    with path.open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == recorded["sha256"]
    model = objdet.load(path, **ON_CPU)
    result = model.predict(PHOTOS["landscape.jpg"], min_score=0.0, max_detections=8)
    assert list(model.labels) == recorded["labels"]
    assert len(result) >= 4
    for found, expected in zip(result.to_dict()["detections"], recorded["detections"], strict=True):
        assert found["label"] == expected["label"]
        assert found["score"] == pytest.approx(expected["score"], abs=1e-4)
        assert found["box"] == pytest.approx(expected["box"], abs=0.02)
        assert ("mask" in found) == ("mask" in expected)
        if "mask" in expected and found["mask"] != expected["mask"]:
            assert coco_mask.iou([found["mask"]], [expected["mask"]], [0])[0, 0] > 0.99
    return model


@pytest.mark.parametrize(("family", "name"), FAMILIES.items())
def test_a_model_saved_in_version_1_gives_the_results_that_it_gave(tmp_path, family, name):
    if family == "transformers":
        pytest.importorskip("transformers")
    path = VERSION_1 / f"{name}.safetensors"
    if (header := path.with_suffix(".header")).exists():
        path = rebuild(header.read_bytes(), tmp_path / path.name)
    model = assert_as_recorded(path, VERSION_1 / f"{name}.json")
    assert model.parts.spec.network.family == family
    (tmp_path / path.name).unlink(missing_ok=True)


def test_a_model_saved_in_version_2_gives_the_results_that_it_gave():
    path = SAMPLES / "format_version_2.safetensors"
    assert_as_recorded(path, path.with_suffix(".json"))
