"""`CudaEngine` with its real capture code and interpreted kernels, over stand-in streams."""

import gc
import os
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import objdet
from objdet.detector import Detector
from objdet.ops import kernels
from objdet.ops.activations import add_and_activate
from objdet.ops.kernels import deform, epilogue, preprocess
from objdet.results import rle
from objdet.runtime.cuda import graphs
from objdet.runtime.target import Target
from testkit.parity import assert_same
from testkit.seeded_models import (
    FAMILIES,
    PHOTOS,
    seeded_parts,
    settings_of,
    tiny_parts,
    with_roi_heads,
)
from testkit.yolo_models import tiny_yolo_parts
from tests.runtime.fake_cuda import FakeGpu

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda_hardware.py runs instead"),
    # The interpreter computes with NumPy, which warns of masked-off lanes.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

PIXELS = objdet.read_image(PHOTOS["landscape.jpg"])[::3, ::3]
DETR, RCNN, YOLACT = "detr_resnet50", "mask_rcnn_resnet50_detectron2", "yolact_resnet50"
# Their bins.
YOLOS = {"yolo11": 16, "yolo26": 1}
DEFORMABLE = "mask_rcnn_resnet50_dcn_mmdet"


@pytest.fixture
def gpu(monkeypatch):
    # The interpreter's cost is in the number of programs.
    for module in (deform, epilogue, preprocess):
        monkeypatch.setattr(module, "BLOCK", 1 << 15)
    kernel = epilogue.epilogue

    def interpreted_for_the_smallest_maps(x, bias, residual, activation):
        if x.numel() <= 1024:
            return kernel(x, bias, residual, activation)
        return add_and_activate(x[:, : len(bias)] + bias[:, None, None], residual, activation)

    monkeypatch.setattr(epilogue, "epilogue", interpreted_for_the_smallest_maps)
    return FakeGpu(monkeypatch)


def small_parts(name):
    parts = tiny_yolo_parts(True, YOLOS[name]) if name in YOLOS else tiny_parts(name)
    spec = parts.spec.replace(
        thresholds=parts.spec.thresholds.replace(min_score=0.1, max_detections=3)
    )
    network = spec.network
    if network.family != "rcnn":
        return replace(parts, name=name, spec=spec)

    def with_few_bins(head):
        """The interpreter pools one at a time."""
        return head.replace(pooler=head.pooler.replace(size=2))

    network = network.replace(rpn=network.rpn.replace(count=2))
    network = with_roi_heads(network, with_few_bins, with_few_bins)
    return seeded_parts(name, spec.replace(network=network))


def both(gpu, name, precision="fp32"):
    """A model on the stand-in, and the same one on the CPU."""
    parts = small_parts(name)
    with gpu.loading():
        model = Detector(parts, Target("cpu", precision, "torch"))
    return model, Detector(parts, Target("cpu", "fp32", "torch"))


def assert_agree(model, reference, images, **options):
    results = ([each.predict(image, **options) for image in images] for each in (reference, model))
    assert_same(*results, options.get("min_score", 0.1))


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "objdet"]


@pytest.mark.parametrize("name", [*FAMILIES, *YOLOS])
def test_each_family_replays_with_other_pixels_and_thresholds(gpu, name):
    model, reference = both(gpu, name)
    assert_agree(model, reference, [PIXELS] * 2)
    assert_agree(model, reference, [PIXELS[::-1]], min_score=0.05, iou_threshold=0.3)
    assert "cuda_path='graphs'" in repr(model)
    assert (gpu.captures, gpu.replays) == (1, 2)


def test_validation_has_graphs_of_its_own(gpu):
    model, reference = both(gpu, "yolo11")
    assert_agree(model, reference, [PIXELS] * 2)
    twins = model.for_evaluation(), reference.for_evaluation()
    assert_agree(*twins, [PIXELS] * 3, max_detections=3, min_score=0.1)
    assert gpu.captures == 2


def test_a_replay_follows_each_classs_threshold_and_merging(gpu):
    model, reference = both(gpu, DETR)
    assert_agree(model, reference, [PIXELS] * 2)
    label = reference.predict(PIXELS)[0].label
    for options in [{"min_score": {label: 0.999}}, {"merge_classes": True, "iou_threshold": 0.1}]:
        actual, expected = (each.predict(PIXELS, **options) for each in (model, reference))
        assert not np.array_equal(expected.scores, reference.predict(PIXELS).scores)
        assert actual.scores == pytest.approx(expected.scores, abs=1e-4)
    assert gpu.captures == 1


def test_16_bits_pass_the_self_check(gpu):
    model, reference = both(gpu, DEFORMABLE, "fp16")
    scores = [each.predict(PIXELS).scores[0] for each in (model, reference)]
    assert scores[0] == pytest.approx(scores[1], abs=0.02)
    assert "cuda_path='graphs'" in repr(model)


def test_a_transformers_model_replays_its_backbone(gpu, tmp_path):
    pytest.importorskip("transformers")
    from testkit.transformers_models import SMALL, save_seeded

    save_seeded(SMALL["detr"], tmp_path, PHOTOS["landscape.jpg"])
    settings = {"device": "cpu", "precision": "fp32", "backend": "torch"}
    with gpu.loading():
        model = objdet.load(f"hf:{tmp_path}", **settings)
    reference = objdet.load(f"hf:{tmp_path}", **settings)
    assert_agree(model, reference, [PIXELS] * 2 + [PIXELS[::-1]], min_score=0.1)
    assert (gpu.captures, gpu.replays) == (1, 2)


def test_only_full_batches_and_single_images_get_graphs(gpu):
    model, reference = both(gpu, DETR)
    for count in (3, 2, 7):
        images = [np.roll(PIXELS, 50 * n, 1) for n in range(count)]
        assert_same(*(list(m.predict_many(images, batch_size=3)) for m in (reference, model)))
    assert gpu.captures == 2


def test_results_are_built_and_masks_encoded_off_the_feeding_thread(gpu, monkeypatch):
    threads, from_grid = set(), rle.from_grid

    def watched(*arguments):
        threads.add(threading.current_thread())
        return from_grid(*arguments)

    monkeypatch.setattr(rle, "from_grid", watched)
    model, _ = both(gpu, RCNN)
    assert [d.mask.to_rle() for result in model.predict_many([PIXELS]) for d in result]
    assert threads
    assert threading.current_thread() not in threads


def add_one(x):
    return (x + 1,)


def test_at_the_cap_new_shapes_run_eagerly_and_no_graph_is_lost(gpu):
    cache = graphs.GraphCache(torch.device("cpu"))
    sizes = range(1, graphs.MAX_GRAPHS + 20)
    for value in range(3):
        for size in sizes:
            (output,) = cache.run(None, add_one, torch.full((size,), float(value)))
            assert (output == value + 1).all()
        assert len(cache) == (graphs.MAX_GRAPHS if value else 0)
    assert (gpu.captures, cache.failure) == (graphs.MAX_GRAPHS, None)


def test_capturing_stops_at_a_share_of_the_memory(gpu):
    def reserve():
        gpu.reserved += 1 << 30

    gpu.during_capture, cache = reserve, graphs.GraphCache(torch.device("cpu"))
    for size in [1, 2, 3, 4] * 2:
        cache.run(None, add_one, torch.zeros(size))
    assert (len(cache), cache.failure) == (2, None)


def test_graphs_share_their_input_buffers(gpu):
    cache, buffers = graphs.GraphCache(torch.device("cpu")), {}

    def forward(x):
        if gpu.current_stream().capture:
            buffers[x.data_ptr()] = x.untyped_storage().nbytes()
        return (x + 1,)

    for size in [*range(100, 200)] * 2:
        cache.run(None, forward, torch.zeros(size))
    assert len(cache) == 100
    assert sum(buffers.values()) <= 4 * 300


def test_dropping_a_model_leaves_the_graphs_of_all_others(gpu):
    """More come and go than torch has streams."""

    def captured():
        cache = graphs.GraphCache(torch.device("cpu"))
        for _ in range(2):
            cache.run(None, add_one, torch.zeros(1))
        assert len(cache) == 1
        return cache

    lasting = captured()
    for _ in range(40):
        captured()
        assert lasting.run(None, add_one, torch.ones(1))[0] == 2
    assert len(lasting) == 1


def test_threads_free_their_outputs_while_others_capture(gpu, caplog):
    model, reference = both(gpu, DETR)
    images = [PIXELS[:, : 200 - 12 * n] for n in range(5)] * 3
    random.Random(0).shuffle(images)
    engine, settings = gpu.engines[DETR], settings_of(model)
    held = [engine.submit([engine.prepare(PIXELS[:50])], settings)]
    gpu.during_capture = held.clear
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(model.predict, images))
    assert_same(list(map(reference.predict, images)), actual)
    assert gpu.captures >= 4
    assert (held, warnings_of(caplog)) == ([], [])


def out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("fault", ["memory", "sync", "wrong replay"])
def test_a_bad_capture_gives_the_eager_answer_and_switches_graphs_off(gpu, caplog, fault):
    model, reference = both(gpu, DETR)
    assert_agree(model, reference, [PIXELS] * 2)
    if fault == "wrong replay":
        gpu.steps_to_replay = lambda steps: steps[: len(steps) // 2]
    else:
        spoil = lambda: gpu.current_stream().record_event()  # noqa: E731
        gpu.during_capture = out_of_memory if fault == "memory" else spoil
    assert_agree(model, reference, [PIXELS[:, :160]] * 3 + [PIXELS])
    assert "cuda_path='kernels'" in repr(model)
    assert len(gpu.engines[DETR].graphs) == 0
    (warning,) = warnings_of(caplog)
    assert "without CUDA graphs" in warning


def test_graphs_give_way_when_memory_runs_out(gpu, monkeypatch):
    model, reference = both(gpu, DETR)
    assert_agree(model, reference, [PIXELS] * 3)
    engine = gpu.engines[DETR]
    engine.network.register_forward_pre_hook(lambda *_: out_of_memory() if engine.graphs else None)
    assert_agree(model, reference, [PIXELS[:, :160]])
    assert "cuda_path='kernels'" in repr(model)


def wrong(function, spoil):
    return lambda *arguments: spoil(function(*arguments))


PLANTED = {
    "NMS": (RCNN, "nms", lambda slots: slots.masked_fill(slots > 0, -1)),
    "box decoding": (RCNN, "decode", lambda found: found._replace(boxes=found.boxes + 0.5)),
    "RoIAlign": (RCNN, "roi_align", lambda pooled: pooled.flip(1)),
    "selection": (DETR, "select", lambda top: top._replace(indices=top.indices // 2)),
    "epilogue": (DETR, (epilogue, "epilogue"), lambda x: x * 1.02),
    "deformable sampling": (DEFORMABLE, (deform, "deformed_patches"), lambda x: x.roll(1, 3)),
    "resizing": (DETR, (preprocess, "preprocess"), lambda x: x.copy_(x.flip(-1))),
}


@pytest.mark.parametrize("kernel", PLANTED)
def test_a_wrong_kernel_is_caught_even_on_a_blank_first_image(gpu, monkeypatch, caplog, kernel):
    name, place, spoil = PLANTED[kernel]
    if isinstance(place, str):
        planted = {place: wrong(getattr(kernels.KERNELS, place), spoil)}
        monkeypatch.setattr(kernels, "KERNELS", replace(kernels.KERNELS, **planted))
    else:
        monkeypatch.setattr(*place, wrong(getattr(*place), spoil))
    model, reference = both(gpu, name)
    assert len(model.predict(np.zeros_like(PIXELS), min_score=1.0)) == 0
    assert "cuda_path='plain'" in repr(model)
    assert_agree(model, reference, [PIXELS] * 2)
    (warning,) = warnings_of(caplog)
    assert f"the {kernel} kernel disagrees" in warning
    assert gpu.captures == 0


def test_a_kernel_that_cannot_be_built_is_done_without(gpu, monkeypatch, caplog):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(epilogue, "epilogue", no_compiler)
    assert_agree(*both(gpu, DETR), [PIXELS] * 2)
    (warning,) = warnings_of(caplog)
    assert "in plain PyTorch" in warning
    assert "C compiler" in warning


def test_without_triton_the_plain_path_runs(gpu, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "objdet.ops.kernels", None)
    assert_agree(*both(gpu, YOLACT), [PIXELS] * 2)
    assert len(warnings_of(caplog)) == 1


def test_an_input_that_no_path_can_run_costs_no_speed(gpu):
    def refuse_strips(_, inputs):
        if inputs[0].shape[1] < 32:
            raise RuntimeError("too thin")

    model, _ = both(gpu, DETR)
    gpu.engines[DETR].network.register_forward_pre_hook(refuse_strips)
    with pytest.raises(RuntimeError, match="too thin"):
        model.predict(PIXELS[:7])
    assert "cuda_path='graphs'" in repr(model)


@pytest.mark.parametrize("path", ["plain", "kernels"])
def test_the_environment_can_force_a_slower_path(gpu, monkeypatch, caplog, path):
    monkeypatch.setenv("OBJDET_CUDA_PATH", path)
    if path == "plain":
        monkeypatch.delattr(epilogue, "epilogue")
    model, reference = both(gpu, DETR)
    assert_agree(model, reference, [PIXELS] * 3)
    assert f"cuda_path='{path}'" in repr(model)
    assert (gpu.captures, warnings_of(caplog)) == (0, [])


def test_an_image_too_large_to_upload_is_resized_on_the_host(gpu):
    model, reference = both(gpu, YOLACT)
    assert_agree(model, reference, [np.tile(PIXELS[:40], (1, 42, 1))])
    assert "cuda_path='graphs'" in repr(model)


def test_del_frees_a_model_without_the_collector(gpu):
    model, _ = both(gpu, DETR)
    list(model.predict_many([PIXELS] * 3))
    engine = gpu.engines[DETR]
    parts = [weakref.ref(part) for part in (engine.graphs, *engine.network.modules())]
    gc.disable()
    try:
        for thread in threading.enumerate():
            if thread.name.startswith("objdet-"):
                thread.join()
        del model, engine
        assert [part for part in parts if part() is not None] == []
    finally:
        gc.enable()


def test_models_on_one_device_share_a_lock(gpu):
    models = both(gpu, DETR), both(gpu, YOLACT)
    assert gpu.engines[DETR].lock is gpu.engines[YOLACT].lock, models


def test_after_a_fork_it_says_to_spawn(gpu, monkeypatch):
    model, _ = both(gpu, DETR)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(objdet.ObjdetError, match="spawn"):
        model.predict(PIXELS)
