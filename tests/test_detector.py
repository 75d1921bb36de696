import io
import itertools
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision

import objdet
from objdet.runtime.batching import group
from testkit.parity import assert_same
from testkit.seeded_models import (
    FAMILIES,
    PHOTOS,
    REFERENCE,
    settings_of,
    tiny_detector,
    tiny_model,
)

PHOTO = PHOTOS["landscape.jpg"]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture
def batch_sizes(model, monkeypatch):
    sizes, submit = [], model.pipeline.engine.submit

    def counting(inputs, settings):
        sizes.append(len(inputs))
        return submit(inputs, settings)

    monkeypatch.setattr(model.pipeline.engine, "submit", counting)
    return sizes


def test_a_result_describes_the_photo(model):
    result = model.predict(PHOTO)
    assert (result.width, result.height, result.source) == (600, 400, str(PHOTO))
    assert len(result) > 0
    assert (result.scores > 0.3).all()
    assert (result.boxes >= 0).all()
    assert (result.boxes <= [600, 400, 600, 400]).all()
    assert result[0].mask.to_numpy().shape == (400, 600)
    assert "precision='fp32', backend='torch'" in repr(model)


@pytest.mark.parametrize("name", ["faster_rcnn_resnet50_detectron2", "yolact_resnet50"])
def test_classes_apply_before_the_cap(name):
    model = tiny_detector(name)
    everything = model.predict(PHOTO, min_score=0.01, max_detections=5000)
    other = (everything[0].class_id + 1) % 3
    expected = everything[everything.class_ids == other][:2]
    for classes in ([other], model.labels[other], np.array([other])):
        actual = model.predict(PHOTO, min_score=0.01, classes=classes, max_detections=2)
        assert_same([expected], [actual], 0.01)
    assert len(model.predict(PHOTO, classes=[])) == 0


@pytest.mark.parametrize("merge_classes", [False, True])
def test_detr_has_no_nms_unless_an_iou_threshold_is_given(merge_classes):
    model = tiny_detector("detr_resnet50")
    everything = model.predict(PHOTO, min_score=0.0)
    assert len(everything) == model.parts.spec.network.queries
    kept = model.predict(PHOTO, min_score=0.0, iou_threshold=0.3, merge_classes=merge_classes)
    # NMS sees the boxes before they are clipped to the photo.
    engine = model.pipeline.engine
    inputs = [engine.prepare(objdet.read_image(PHOTO))]
    raw = engine.submit(inputs, settings_of(model, min_score=0))()
    groups = raw.classes[0] * (not merge_classes)
    survivors = torchvision.ops.batched_nms(raw.boxes[0], raw.scores[0], groups, 0.3)
    assert 0 < len(kept) < len(everything)
    assert kept == everything[survivors.tolist()]


def test_a_low_min_score_goes_below_the_origins_own(model):
    result = model.predict(PHOTO, min_score=0.0, max_detections=1000)
    assert result.scores.min() < model.thresholds.eval_min_score


def test_evaluation_settings_leave_the_model_as_it_was():
    model = tiny_detector("yolov2_darknet19")
    assert model.for_evaluation().thresholds.iou_threshold == 0.6
    assert model.thresholds.iou_threshold == 0.5
    assert tiny_model().for_evaluation().thresholds.min_score == 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_score": 30}, "min_score must be a number from 0 to 1, not 30"),
        ({"min_score": float("nan")}, "min_score"),
        ({"iou_threshold": "0.5"}, "iou_threshold"),
        ({"max_detections": 0}, "max_detections"),
        ({"classes": ["washr"]}, "unknown class 'washr'; the nearest names are washer"),
        ({"classes": [3]}, "from 0 to 2"),
        ({"classes": [True]}, "unknown class"),
        ({"tile": -1}, "tile"),
    ],
)
def test_bad_options_are_refused_at_once(model, options, message):
    with pytest.raises(objdet.ObjdetError, match=message):
        model.predict(PHOTO, **options)
    with pytest.raises(objdet.ObjdetError, match=message):
        model.predict_many([PHOTO], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "yolact_resnet100"}, "nearest names are yolact_resnet101"),
        ({"device": "cuda:99"}, "not there"),
        ({"device": "gpu"}, "unknown device"),
        ({"precision": "half"}, "unknown precision"),
        ({"backend": "onnx"}, "unknown backend"),
        ({"precision": "int8"}, "calibration"),
        ({"precision": "fp16", "backend": "openvino"}, "OpenVINO runs on the CPU"),
    ],
)
def test_bad_load_options_are_refused_before_any_download(options, message):
    with pytest.raises(objdet.ObjdetError, match=message):
        objdet.load(**{"model": "ssd300_vgg16_mmdet", **options})


@pytest.mark.parametrize(
    "name", ["detr_resnet50", "mask_rcnn_resnet50_torchvision", "yolact_resnet50"]
)
@pytest.mark.parametrize("shape", [(1, 1), (10, 10_000), (10_000, 1)])
def test_extreme_shapes(name, shape):
    result = tiny_detector(name).predict(np.full((*shape, 3), 90, np.uint8), min_score=0.0)
    assert (result.height, result.width) == shape
    assert all(d.mask is None or d.mask.to_numpy().shape == shape for d in result)


def test_many_are_batched_by_shape_and_come_in_order(model, batch_sizes):
    photos = [PHOTO, PHOTOS["portrait.jpg"]] * 4
    results = list(model.predict_many(photos, batch_size=4))
    assert batch_sizes == [4, 4]
    assert [result.source for result in results] == list(map(str, photos))
    assert len(list(model.predict_many(REFERENCE / "photos"))) == 3


def test_many_is_lazy_even_behind_a_rare_shape(model):
    pulled = itertools.count()
    endless = (PHOTO if next(pulled) else PHOTOS["portrait.jpg"] for _ in itertools.count())
    assert next(model.predict_many(endless, batch_size=2)).height == 511
    assert next(pulled) < 20


def test_groups_wait_for_a_bounded_time():
    batches = list(group("abbbbbba.", lambda item: None if item == "." else item, 3, window=4))
    assert list(map("".join, batches)) == ["bbb", "a", "bbb", ".", "a"]


def test_a_reused_buffer_or_closed_file_is_read_in_time(model):
    pixels = objdet.read_image(PHOTO)[:96, :128]
    frames = [pixels, pixels[::-1], pixels[:, ::-1]]

    def camera():
        buffer = np.empty_like(pixels)
        for frame in frames:
            buffer[:] = frame
            yield buffer
        with io.BytesIO(PHOTO.read_bytes()) as file:
            yield file

    results = list(model.predict_many(camera(), batch_size=4))
    expected = [model.predict(image) for image in [*frames, PHOTO]]
    assert_same(expected, results)
    assert results[0][:0].draw() == expected[0][:0].draw()


def test_a_broken_image_raises_in_its_turn_or_is_passed_over(model):
    images = [PHOTO, b"not an image", PHOTO]
    results = model.predict_many(images, batch_size=4)
    assert next(results).width == 600
    with pytest.raises(objdet.ImageError):
        next(results)
    failures = []
    results = model.predict_many(images, on_error=lambda source, _: failures.append(source))
    assert (len(list(results)), failures) == (2, [b"not an image"])


def test_what_came_before_a_failing_source_is_still_predicted(model):
    def cut_short():
        yield from [PHOTO] * 3
        raise OSError("unplugged")

    results = model.predict_many(cut_short(), batch_size=8)
    assert len(list(itertools.islice(results, 3))) == 3
    with pytest.raises(OSError, match="unplugged"):
        next(results)


@pytest.mark.parametrize("one", [str(PHOTO), b"bytes", np.zeros((9, 9, 3), np.uint8), io.BytesIO()])
def test_many_refuses_one_image(model, one):
    with pytest.raises(objdet.ObjdetError, match="call predict"):
        model.predict_many(one)


def test_the_batch_halves_when_memory_runs_out(model, batch_sizes, monkeypatch):
    submit = model.pipeline.engine.submit

    def cramped(inputs, settings):
        if len(inputs) > 2:
            raise torch.OutOfMemoryError
        return submit(inputs, settings)

    monkeypatch.setattr(model.pipeline.engine, "submit", cramped)
    assert len(list(model.predict_many([PHOTO] * 10, batch_size=8))) == 10
    assert batch_sizes == [2] * 5


def test_threads_with_their_own_thresholds_get_the_serial_results(model):
    other = tiny_detector("yolact_resnet50")
    calls = [
        (detector, {"min_score": 0.05 * n, "iou_threshold": 0.2 + 0.1 * n, "max_detections": 3 + n})
        for n in range(8)
        for detector in (model, model, other)
    ]

    def run(call):
        return call[0].predict(PHOTO, **call[1]).to_dict()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, calls)) == list(map(run, calls))


def test_the_callers_torch_modes_do_not_matter(model):
    expected = model.predict(PHOTO).to_dict()
    with torch.autocast("cpu"):
        assert model.predict(PHOTO).to_dict() == expected
    results = model.predict_many([PHOTO] * 2)
    next(results)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_applications_default_device_and_dtype_do_not_matter(name):
    model = tiny_detector(name)
    expected = model.predict(PHOTO)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert model.predict(PHOTO) == expected
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("tile", [None, 256])
def test_an_image_too_big_to_resize_is_a_broken_image(model, monkeypatch, tile):
    def exhaust_memory(*_):
        raise MemoryError

    monkeypatch.setattr(model.pipeline.engine, "prepare", exhaust_memory)
    errors = []
    assert not list(model.predict_many([PHOTO], tile=tile, on_error=lambda _, e: errors.append(e)))
    assert [type(error) for error in errors] == [objdet.ImageError]


def test_a_model_can_be_pickled(model):
    twin = pickle.loads(pickle.dumps(model.for_evaluation()))
    assert twin.fingerprint == model.fingerprint != tiny_model(masks=False).fingerprint
    assert twin.predict(PHOTO).to_dict() == model.for_evaluation().predict(PHOTO).to_dict()


def test_global_settings_are_left_as_found(model, tmp_path):
    model.save(tmp_path / "tiny.safetensors")
    program = """
import os, sys, torch
from PIL import Image, ImageFile
def state():
    cudnn = torch.backends.cudnn
    return (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
        torch.get_float32_matmul_precision(), cudnn.benchmark, cudnn.allow_tf32, dict(os.environ),
        torch.get_rng_state().tolist(), Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES)
before = state()
import objdet
objdet.load(sys.argv[1], backend="torch").predict(sys.argv[2]).draw()
assert state() == before
assert "torchvision" not in sys.modules
"""
    command = [sys.executable, "-W", "error", "-c", program, tmp_path / "tiny.safetensors", PHOTO]
    subprocess.run(command, check=True)
