"""Every shortcut, fusion and backend against the dense network as written."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import objdet
from objdet.detector import Detector
from objdet.models.yolact import ProtoNet
from objdet.ops import Ops
from objdet.ops.candidates import Candidates
from objdet.runtime.build import plain_engine
from objdet.runtime.engine import Settings
from objdet.runtime.target import Target
from tests.parity import assert_same
from tests.seeded_models import FAMILIES, PHOTOS, tiny_detector, tiny_parts

PHOTO = PHOTOS["landscape.jpg"]


def dense_detector(name):
    model = tiny_detector(name)
    model._pipeline.engine = plain_engine(tiny_parts(name))
    model._pipeline.engine.ops = Ops(static=True)
    return model


@pytest.mark.parametrize("name", FAMILIES)
def test_shortcuts_give_the_dense_answers(name):
    dense, tuned = dense_detector(name), tiny_detector(name)
    for options in [
        {"min_score": 0.3},
        {"min_score": 0.0, "max_detections": 120},
        {"min_score": 0.01, "max_detections": 1, "classes": [1, 2, 0]},
    ]:
        expected, actual = ([model.predict(PHOTO, **options)] for model in (dense, tuned))
        assert_same(expected, actual, options["min_score"])


@pytest.mark.parametrize("name", ["detr_resnet50", "retinanet_resnet50_mmdet"])
@pytest.mark.parametrize("window", [np.s_[:, 200:230], np.s_[100:130]])
def test_maps_one_cell_wide_give_the_dense_answers(name, window):
    strip = objdet.read_image(PHOTO)[window]
    dense, tuned = dense_detector(name), tiny_detector(name)
    assert_same(*([model.predict(strip, min_score=0.1)] for model in (dense, tuned)), 0.1)


@pytest.mark.parametrize("name", FAMILIES)
def test_batch_mates_do_not_matter(name):
    model, pixels = tiny_detector(name), objdet.read_image(PHOTO)
    images = [pixels, pixels[::-1, :590], np.zeros_like(pixels)]
    alone = [model.predict(image) for image in images]
    assert_same(alone, list(model.predict_many(images, batch_size=3)))


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_found_is_an_empty_result(name):
    result = tiny_detector(name).predict(PHOTO, min_score=1.0)
    assert (len(result), result.boxes.shape) == (0, (0, 4))


@pytest.mark.parametrize("corner", [0, 3, 57, 130, 255, 280])
def test_prototypes_under_a_box_equal_those_of_the_whole_image(corner):
    network = plain_engine(tiny_parts("yolact_resnet50")).network
    rng = torch.Generator().manual_seed(corner)
    finest = torch.randn(1, 40, 40, 16, generator=rng)
    coefficients = torch.randn(1, 1, 32, generator=rng)
    box = torch.tensor([[[corner, corner / 2, corner + 61.0, corner / 2 + 53]]])
    found, sizes = Candidates(torch.ones(1, 1), None, None, box), torch.tensor([[320.0, 320.0]])
    seen = []
    assert isinstance(network.protonet, ProtoNet)
    network.protonet.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    dense, sparse = (network._masks(finest, coefficients, found, sizes, d) for d in (True, False))
    torch.testing.assert_close(sparse, dense, rtol=0, atol=1e-4)
    assert seen[1] < seen[0]


@pytest.mark.parametrize("size", [(37, 50), (400, 600)])
def test_a_yolact_mask_is_its_grid_resized_to_the_photo(size):
    model, (height, width) = tiny_detector("yolact_resnet50"), size
    pixels = objdet.read_image(PHOTO)[:height, :width].copy()
    engine, settings = model._pipeline.engine, model._settings(0.1, max_detections=60)
    grids = engine.submit([engine.prepare(pixels)], settings)().masks
    expected = torch.nn.functional.interpolate(grids, size, mode="bilinear")[0] > 0.5
    masks = model.predict(pixels, min_score=0.1, max_detections=60).masks
    assert expected.any()
    assert (np.stack([mask.to_numpy() for mask in masks]) != expected.numpy()).sum() <= 5


@pytest.mark.parametrize("backend", ["torch", "openvino"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_default_precision_is_close_to_fp32(name, backend):
    if backend == "openvino":
        pytest.importorskip("openvino")
    exact, fast = tiny_detector(name), tiny_detector(name, precision="auto", backend=backend)
    for photo in (PHOTO, PHOTOS["portrait.jpg"]):
        expected, actual = exact.predict(photo), fast.predict(photo)
        assert actual.scores[:3] == pytest.approx(expected.scores[:3], abs=0.05)
        assert np.abs(actual.boxes[:, None] - expected.boxes[:5]).max(2).min() < 0.02 * 600


def scaled(name, factors):
    parts = tiny_parts(name)
    weights = {key: tensor * factors.get(key, 1) for key, tensor in parts.weights.items()}
    return replace(parts, weights=weights)


@pytest.mark.parametrize("name", ["retinanet_resnet50_mmdet", "mask_rcnn_resnet50_mmdet"])
def test_an_overflow_is_run_again_in_fp32(name):
    factors = {"body.trunk.stem.weight": 1e5, "body.trunk.stem.bias": 1e5}
    factors |= {f"body.trunk.stages.0.0.{conv}.weight": 1e-5 for conv in ("conv1", "shortcut")}
    parts = scaled(name, factors)
    wide, narrow = (Detector(parts, Target("cpu", p, "torch")) for p in ("fp32", "fp16"))
    engine = narrow._pipeline.engine
    settings = Settings(narrow.thresholds, (True,) * 3)
    assert not engine.submit([engine.prepare(objdet.read_image(PHOTO))], settings)().peak.isfinite()
    assert_same([wide.predict(PHOTO)], [narrow.predict(PHOTO)])


def test_an_overflow_in_fp32_is_an_error():
    factors = {"body.classifier.weight": 1e30, "body.tower.1.weight": 1e30}
    model = Detector(scaled("retinanet_resnet50_mmdet", factors), Target("cpu", "fp32", "torch"))
    with pytest.raises(objdet.ObjdetError, match="NaN or infinite"):
        model.predict(PHOTO)
