"""The whole CUDA path on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import objdet
from testkit.parity import assert_same
from testkit.seeded_models import FAMILIES, PHOTOS, settings_of, tiny_detector
from testkit.yolo_models import tiny_yolo

pytestmark = pytest.mark.cuda

PHOTO = PHOTOS["landscape.jpg"]
PIXELS = objdet.read_image(PHOTO)
CALLS = [
    {"min_score": 0.3},
    {"min_score": 0.2, "iou_threshold": 0.3},
    {"min_score": 0.1, "iou_threshold": 0.8},
    {"min_score": 0.0, "classes": [0, 2]},
]


@pytest.fixture(autouse=True)
def _exact_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_replays_follow_their_inputs(model, reference):
    """One shape, so one graph, but other pixels and thresholds each time."""
    images = [PIXELS, PIXELS[::-1], PIXELS[:, ::-1], PIXELS[:, :, ::-1]]
    calls = list(zip(images, CALLS, strict=True))
    actual = [model.predict(image, **options) for image, options in calls]
    assert_same([reference.predict(image, **options) for image, options in calls], actual)
    expected = list(reference.predict_many(images * 2))
    assert_same(expected, list(model.predict_many(images * 2, batch_size=2)))
    assert "cuda_path='graphs'" in repr(model)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_gpu_agrees_with_the_cpu(name):
    assert_replays_follow_their_inputs(tiny_detector(name, "cuda"), tiny_detector(name))


@pytest.mark.parametrize("bins", [1, 16])
def test_a_yolo_on_the_gpu_agrees_with_the_cpu(bins):
    assert_replays_follow_their_inputs(tiny_yolo(True, bins, "cuda"), tiny_yolo(True, bins))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_there_is_no_sync_but_the_last(name, precision):
    model = tiny_detector(name, "cuda", precision)
    pipeline, settings = model.pipeline, settings_of(model)
    for _ in range(3):  # Compiling, the self-check and a capture's first replay do wait.
        model.predict(PHOTO)
    assert "cuda_path='graphs'" in repr(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        waits = [pipeline.start([pipeline.read(PHOTO, settings)], settings) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    best = tiny_detector(name).predict(PHOTO).scores[0]
    assert [wait()[0].scores[0] for wait in waits] == pytest.approx([best] * 3, abs=0.1)


def test_capture_survives_other_threads():
    names = ["yolact_resnet50", "mask_rcnn_resnet50_detectron2"]
    models = {name: tiny_detector(name, "cuda") for name in names}
    calls = [
        (name, photo, options) for options in CALLS for photo in PHOTOS.values() for name in models
    ]

    def run(call):
        torch.rand(1000, device="cuda").sum().item()
        return models[call[0]].predict(call[1], **call[2])

    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(run, calls))
    assert_same([tiny_detector(name).predict(photo, **o) for name, photo, o in calls], actual)


@pytest.mark.parametrize("name", ["detr_resnet50", "mask_rcnn_resnet50_detectron2"])
def test_graphs_outlive_other_models_and_an_emptied_cache(name):
    images = [PIXELS[:, : 600 - 20 * n] for n in range(20)] * 3
    model, reference = tiny_detector(name, "cuda"), tiny_detector(name)
    actual = []
    for count, image in enumerate(images):
        actual.append(model.predict(image))
        if count % 15 == 0:
            list(tiny_detector(name, "cuda").predict_many([PIXELS] * 3, batch_size=1))
        torch.cuda.empty_cache()
    assert_same(list(map(reference.predict, images)), actual)
    assert "cuda_path='graphs'" in repr(model)
