"""Real weights on real photos. `OBJDET_TEST_COCO` names a folder of recorded COCO detections."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask

import objdet
from objdet.errors import UnreachableError
from objdet.results import coco
from testkit.parity import assert_faithful
from testkit.seeded_models import PHOTOS


def published(name, **options):
    """A server out of reach skips the test. A missing or a wrong file fails it."""
    try:
        return objdet.load(name, **options)
    except UnreachableError as error:
        pytest.skip(f"the published file cannot be had here: {error}")


@pytest.fixture
def coco_folder():
    if "OBJDET_TEST_COCO" not in os.environ:
        pytest.skip("OBJDET_TEST_COCO does not name a folder of recorded detections")
    return Path(os.environ["OBJDET_TEST_COCO"])


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_detr_finds_the_objects_in_a_photo(backend):
    model = objdet.load("detr_resnet50", backend=backend)
    assert model.labels == coco.LABELS
    found = {detection.label: detection for detection in model.predict(PHOTOS["landscape.jpg"])}
    assert {"cup", "spoon"} <= set(found)
    assert found["cup"].box == pytest.approx((171, 17, 411, 300), abs=15)
    assert model.predict(PHOTOS["portrait.jpg"])[0].label == "person"


def test_detr_agrees_with_transformers_on_coco(coco_folder):
    expected = json.loads((coco_folder / "detr_resnet50.json").read_text(encoding="utf-8"))
    model = objdet.load("detr_resnet50", device="cpu", precision="fp32")
    pairs = [
        (photo["detections"], model.predict(coco_folder / "images" / file, min_score=0.5))
        for file, photo in list(expected["photos"].items())[::14]
    ]
    assert_faithful(pairs, 0.5)


def test_yolact_agrees_with_its_authors_detections(coco_folder):
    folder = coco_folder / "yolact_published"
    model = published("yolact_resnet101", precision="fp32")
    recorded = json.loads((folder / "detections_yolact_base.json").read_text(encoding="utf-8"))
    overlaps = []
    for image in recorded["images"]:
        result = model.predict(folder / "images" / f"{image['image_id']:012}.jpg", min_score=0.2)
        for wanted in (found for found in image["dets"] if found["score"] > 0.5):
            rivals = [
                coco_mask.iou([found.mask.to_rle()], [wanted["mask"]], [0])[0, 0]
                for found in result
                if found.label == wanted["category"] and abs(found.score - wanted["score"]) < 0.1
            ]
            overlaps.append(max(rivals, default=0))
    # The recording is from an earlier state of the original code: close, but not equal.
    assert np.mean(np.array(overlaps) > 0.8) > 0.9
