import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytest.importorskip("openvino")

import objdet
from objdet.detector import Detector
from objdet.runtime.build import build_engine
from objdet.runtime.onednn import is_x86
from objdet.runtime.openvino import import_quietly
from objdet.runtime.target import Target
from testkit.parity import assert_same
from testkit.seeded_models import PHOTOS, REFERENCE, tiny_detector, tiny_parts
from testkit.yolo_models import tiny_yolo

NAME = "mask_rcnn_resnet50_mmdet"
PHOTO = PHOTOS["landscape.jpg"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OBJDET_CACHE", str(tmp_path))
    return tmp_path


def test_auto_takes_it_where_it_pays():
    def chosen(name, precision="auto"):
        return Target("cpu", precision).settle(tiny_parts(name).spec).backend

    assert chosen("detr_resnet50") == ("openvino" if is_x86() else "torch")
    assert {chosen("detr_resnet50", "fp16"), chosen(NAME), chosen("yolact_plus_resnet50")} == {
        "torch"
    }


def test_batches_threads_and_mixed_sizes_agree_with_torch():
    photos = [*PHOTOS.values()] * 3
    expected = list(tiny_detector(NAME).predict_many(photos))
    model = tiny_detector(NAME, backend="openvino")
    assert_same(expected, list(model.predict_many(photos, batch_size=3)))
    with ThreadPoolExecutor(8) as pool:
        assert_same(expected, list(pool.map(model.predict, photos)))


def test_a_converted_model_is_cached(monkeypatch):
    expected = tiny_detector(NAME, backend="openvino").predict(PHOTO)
    monkeypatch.setattr(import_quietly("openvino"), "convert_model", None)
    assert_same([expected], [tiny_detector(NAME, backend="openvino").predict(PHOTO)])


def test_a_damaged_cache_is_rebuilt(cache):
    expected = tiny_detector(NAME, backend="openvino").predict(PHOTO)
    (weights,) = cache.glob("openvino/*/body.bin")
    size = weights.stat().st_size
    weights.write_bytes(b"cut")
    assert_same([expected], [tiny_detector(NAME, backend="openvino").predict(PHOTO)])
    assert weights.stat().st_size == size


@pytest.mark.parametrize("name", [NAME, "yolact_resnet50"])
def test_int8_is_close_and_quiet(name, cache, capfd):
    pytest.importorskip("nncf")
    model = Detector(tiny_parts(name), Target(precision="int8", calibration=REFERENCE / "photos"))
    assert (model.precision, model.backend) == ("int8", "openvino")
    assert capfd.readouterr().out == ""
    assert "FakeQuantize" in next(cache.glob("openvino/*/body.xml")).read_text()
    assert len(model.predict(PHOTO)) > 0

    # Random weights rank their detections on a knife's edge, so the features are compared.
    def finest_level(detector):
        engine = detector.pipeline.engine
        images = engine.collate([engine.prepare(objdet.read_image(PHOTO))])
        return tree_leaves(engine.network.body(images))[0].float()

    expected = finest_level(tiny_detector(name))
    assert 0 < (finest_level(model) - expected).norm() / expected.norm() < 0.1


def test_an_empty_calibration_folder_is_refused(cache):
    with pytest.raises(objdet.ObjdetError, match="holds no images"):
        Detector(tiny_parts(NAME), Target(precision="int8", calibration=cache))


def test_no_usage_report_can_be_sent(cache):
    tiny_detector(NAME).save(cache / "tiny.safetensors")
    program = """
import sys, objdet
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments
sys.addaudithook(refuse)
objdet.load(sys.argv[1], backend="openvino").predict(sys.argv[2])
assert not [name for name, module in sys.modules.items() if module and "no_telemetry" in name]
"""
    command = [sys.executable, "-W", "error", "-c", program, cache / "tiny.safetensors", PHOTO]
    subprocess.run(command, check=True)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_run_raises_and_never_gives_the_outputs_of_the_one_before(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        network = build_engine(
            tiny_parts("detr_resnet50"), Target("cpu", "fp32", "openvino")
        ).network
    finally:
        torch.set_num_threads(before)
    network.encoder(torch.zeros(1, 6, 32), torch.zeros(1, 6, 32))
    # Like a failed allocation, shapes that do not add up are found only inside the run.
    with pytest.raises(RuntimeError):
        network.encoder(torch.zeros(1, 6, 32), torch.zeros(1, 5, 32))


def test_a_shape_that_recurs_gets_its_own_compile_and_the_same_answers():
    threads, model = torch.get_num_threads(), tiny_yolo(precision="auto", backend="openvino")
    photos = [PHOTOS["landscape.jpg"]] * 5 + [PHOTOS["portrait.jpg"]]
    first, *later, other = map(model.predict, photos)
    assert len(first) > 0
    assert later == [first] * 4
    assert len(other) > 0
    assert len(model.pipeline.engine.network.body.requests) == 2
    assert torch.get_num_threads() == threads
