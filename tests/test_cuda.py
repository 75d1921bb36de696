"""The whole CUDA path on a GPU, and its host logic against stand-ins for streams and graphs."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from PIL import Image

from objdet import specs
from objdet.ops import Ops
from objdet.ops.resize import resize, resized_size
from objdet.runtime import cuda, graphs
from objdet.runtime.build import plain_engine
from tests.parity import assert_same
from tests.seeded_models import FAMILIES, PHOTOS, tiny_detector, tiny_parts

PHOTO = PHOTOS["landscape.jpg"]
CALLS = [
    {"min_score": 0.3},
    {"min_score": 0.2, "iou_threshold": 0.3},
    {"min_score": 0.1, "iou_threshold": 0.8},
    {"min_score": 0.0, "classes": [0, 2]},
]


@pytest.fixture(autouse=True)
def _exact_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def at_input_size(model, photo):
    """A GPU's antialiasing may differ by a grey level, which these tiny random models magnify."""
    image = Image.open(photo)
    size = resized_size(model.parts.spec.preprocess, image.height, image.width)
    return np.asarray(image.resize(size[::-1]))


def assert_replays_follow_their_inputs(model, reference):
    """One shape, so one graph, but other pixels and thresholds each time."""
    pixels = at_input_size(model, PHOTO)
    images = [pixels, pixels[::-1], pixels[:, ::-1], pixels[:, :, ::-1]]
    calls = list(zip(images, CALLS, strict=True))
    actual = [model.predict(image, **options) for image, options in calls]
    assert_same([reference.predict(image, **options) for image, options in calls], actual)
    assert len(model._pipeline.engine.graphs) == 1
    expected = list(reference.predict_many(images * 2))
    assert_same(expected, list(model.predict_many(images * 2, batch_size=2)))


@pytest.mark.cuda
@pytest.mark.parametrize("name", FAMILIES)
def test_the_gpu_agrees_with_the_cpu(name):
    assert_replays_follow_their_inputs(tiny_detector(name, "cuda"), tiny_detector(name))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_there_is_no_sync_but_the_last(name, precision):
    model = tiny_detector(name, "cuda", precision)
    pipeline, settings = model._pipeline, model._settings()
    assert pipeline.engine.ops.static
    model.predict(PHOTO)  # Triton compiles here.
    torch.cuda.set_sync_debug_mode("error")
    try:
        waits = [pipeline.start([pipeline.read(PHOTO)], settings) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    best = tiny_detector(name).predict(PHOTO).scores[0]
    assert [wait()[0].scores[0] for wait in waits] == pytest.approx([best] * 3, abs=0.1)


@pytest.mark.cuda
@pytest.mark.parametrize("size", [(200, 300), (800, 1200)])
@pytest.mark.parametrize(
    ("kind", "levels"), [("opencv", 0), ("float", 0.001), ("pillow", 1), ("torch", 2)]
)
def test_the_gpu_resizes_as_the_cpu_does(size, kind, levels):
    image = torch.from_numpy(np.array(Image.open(PHOTO)))
    spec = specs.Preprocess(size=None, filter=kind)
    error = (resize(image.cuda(), size, spec).cpu().float() - resize(image, size, spec)).abs()
    assert error.max() <= levels
    assert error.mean() < 0.2


@pytest.mark.cuda
def test_capture_survives_other_threads():
    names = ["yolact_resnet50", "mask_rcnn_resnet50_detectron2"]
    models = {name: tiny_detector(name, "cuda") for name in names}
    calls = [
        (name, at_input_size(model, photo), options)
        for options in CALLS
        for photo in PHOTOS.values()
        for name, model in models.items()
    ]

    def run(call):
        torch.rand(1000, device="cuda").sum().item()
        return models[call[0]].predict(call[1], **call[2])

    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(run, calls))
    assert_same([tiny_detector(name).predict(photo, **o) for name, photo, o in calls], actual)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Like a real graph, the stand-in keeps its closure and overwrites its outputs."""

    def capture(_, forward, inputs):
        output = forward(*inputs)

        def replay():
            for static, fresh in zip(output, forward(*inputs), strict=True):
                static is None or static.copy_(fresh)

        return graphs._Graph(SimpleNamespace(replay=replay), inputs, output)

    monkeypatch.setattr(graphs.GraphCache, "_capture", capture)
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    for name in ("stream", "device"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.Tensor, "record_stream", MagicMock())
    copy_out = cuda.map_output
    monkeypatch.setattr(cuda, "map_output", lambda o, f: copy_out(o, lambda x: f(x).clone()))
    monkeypatch.setattr(cuda, "use_kernels", lambda _: Ops(static=True))


def on_pretend_gpu(name, monkeypatch, kernels):
    monkeypatch.setattr(cuda, "kernels_work", lambda _: kernels)
    plain, model = plain_engine(tiny_parts(name)), tiny_detector(name)
    model._pipeline.engine = cuda.CudaEngine(plain.network, plain.spec, plain.device, torch.float32)
    return model


def test_the_host_side_keeps_calls_apart(pretend_gpu, monkeypatch):
    name = "mask_rcnn_resnet50_detectron2"
    model = on_pretend_gpu(name, monkeypatch, kernels=True)
    # Padding that the plain operations trim would change shape between replays.
    model.thresholds = model.thresholds.replace(max_detections=3)
    reference = tiny_detector(name)
    reference.thresholds = model.thresholds
    assert_replays_follow_their_inputs(model, reference)


def test_without_triton_nothing_is_captured(pretend_gpu, monkeypatch):
    model = on_pretend_gpu("yolact_resnet50", monkeypatch, kernels=False)
    expected = [tiny_detector("yolact_resnet50").predict(PHOTO)] * 3
    assert_same(expected, [model.predict(PHOTO) for _ in expected])
    assert len(model._pipeline.engine.graphs) == 0


def test_only_recurring_shapes_are_captured_and_only_so_many(pretend_gpu):
    cache = graphs.GraphCache()
    for key in range(100):
        cache.run(key, lambda x: (x + 1,), torch.zeros(1))
    assert len(cache) == 0
    for key in range(100):
        assert cache.run(key, lambda x: (x + 1,), torch.ones(1))[0] == 2
    assert len(cache) == graphs.MAX_GRAPHS


@pytest.mark.skipif(torch.cuda.is_available(), reason="the probe would succeed")
def test_a_failing_triton_is_reported_once(caplog):
    cuda.kernels_work.cache_clear()
    assert not any(cuda.kernels_work(torch.device("cuda", 0)) for _ in range(2))
    assert caplog.text.count("slower PyTorch path") == 1
