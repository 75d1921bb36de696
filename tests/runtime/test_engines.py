"""Every shortcut, fusion and backend against the dense network as written."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import objdet
from objdet.detector import Detector
from objdet.models.yolact import ProtoNet
from objdet.nn.layers import Conv
from objdet.ops import Ops
from objdet.ops.candidates import Candidates
from objdet.options import Settings
from objdet.runtime import onednn
from objdet.runtime.build import plain_engine
from objdet.runtime.overflow import may_overflow
from objdet.runtime.target import Target
from testkit.parity import assert_each_is_among, assert_same
from testkit.seeded_models import FAMILIES, PHOTOS, settings_of, tiny_detector, tiny_parts

PHOTO = PHOTOS["landscape.jpg"]


def dense_detector(name):
    model = tiny_detector(name)
    model.pipeline.engine = plain_engine(tiny_parts(name))
    model.pipeline.engine.ops = Ops(static=True)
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
    dense, sparse = (
        network.assemble_masks(finest, coefficients, found, sizes, d) for d in (True, False)
    )
    torch.testing.assert_close(sparse, dense, rtol=0, atol=1e-4)
    assert seen[1] < seen[0]


@pytest.mark.parametrize("size", [(37, 50), (400, 600)])
def test_a_yolact_mask_is_its_grid_resized_to_the_photo(size):
    model, (height, width) = tiny_detector("yolact_resnet50"), size
    pixels = objdet.read_image(PHOTO)[:height, :width].copy()
    engine, settings = model.pipeline.engine, settings_of(model, min_score=0.1, max_detections=60)
    grids = engine.submit([engine.prepare(pixels)], settings)().masks
    expected = torch.nn.functional.interpolate(grids, size, mode="bilinear")[0] > 0.5
    masks = model.predict(pixels, min_score=0.1, max_detections=60).masks
    assert expected.any()
    assert (np.stack([mask.to_numpy() for mask in masks]) != expected.numpy()).sum() <= 5


@pytest.fixture(params=["torch", "openvino"])
def backend(request):
    if request.param == "openvino":
        pytest.importorskip("openvino")
    return request.param


def without_close_calls(name):
    """Random weights leave choices to a hair, which any rounding would tip. These make none."""
    parts = scaled(name, {"box_head.classifier.weight": 0.2})
    network = parts.spec.network
    if network.family == "rcnn":
        proposals = network.rpn.replace(top_k=5000, count=7000, iou_threshold=1.0)
        return replace(parts, spec=parts.spec.replace(network=network.replace(rpn=proposals)))
    if network.family == "detr":
        parts.weights["predictor.classifier.bias"][1] += 3
    return parts


@pytest.mark.parametrize("name", FAMILIES)
def test_the_default_precision_keeps_every_detection_close_to_fp32(name, backend):
    parts = without_close_calls(name)
    exact = Detector(parts, Target("cpu", "fp32", "torch"))
    fast = Detector(parts, Target("cpu", "auto", backend))
    # With nothing suppressed, rounding cannot change which of two close rivals survives.
    options = {"iou_threshold": 1.0, "min_score": 0.01, "max_detections": 100}
    for photo in (PHOTO, PHOTOS["portrait.jpg"]):
        expected, actual = (model.predict(photo, **options) for model in (exact, fast))
        assert min(len(expected), len(actual)) >= 20
        assert_each_is_among(expected[:20], actual, box_share=0.02, score_error=0.06)
        assert_each_is_among(actual[:20], expected, box_share=0.02, score_error=0.06)


@pytest.mark.parametrize("name", ["retinanet_resnet50_mmdet", "mask_rcnn_resnet50_mmdet"])
def test_a_last_box_layer_is_not_rounded(name, backend):
    """Its bias alone moves the boxes here, by a number that bf16 cannot hold."""
    parts = tiny_parts(name)
    layer = "roi_heads.box_head.deltas" if "rcnn" in name else "deltas.output"
    weights = dict(parts.weights)
    weights[f"{layer}.weight"] = torch.zeros_like(weights[f"{layer}.weight"])
    weights[f"{layer}.bias"] = torch.full_like(weights[f"{layer}.bias"], 0.251)
    if "rcnn" in name:
        weights["rpn.head.deltas.weight"] = torch.zeros_like(weights["rpn.head.deltas.weight"])
        weights["rpn.head.deltas.bias"] = torch.zeros_like(weights["rpn.head.deltas.bias"])
    exact, fast = (
        Detector(replace(parts, weights=weights), target).predict(PHOTO)
        for target in (Target("cpu", "fp32", "torch"), Target("cpu", "auto", backend))
    )
    assert np.median(np.abs(fast.boxes[:, None] - exact.boxes).max(2).min(1)) < 1e-3


def scaled(name, factors):
    parts = tiny_parts(name)
    weights = {key: tensor * factors.get(key, 1) for key, tensor in parts.weights.items()}
    return replace(parts, weights=weights)


@pytest.mark.parametrize("name", ["retinanet_resnet50_mmdet", "mask_rcnn_resnet50_mmdet"])
def test_an_overflow_is_run_again_in_fp32(name):
    factors = {"body.backbone.stem.weight": 1e5, "body.backbone.stem.bias": 1e5}
    factors |= {f"body.backbone.stages.0.0.{conv}.weight": 1e-5 for conv in ("conv1", "shortcut")}
    parts = scaled(name, factors)
    wide, narrow = (Detector(parts, Target("cpu", p, "torch")) for p in ("fp32", "fp16"))
    engine = narrow.pipeline.engine
    settings = Settings.for_all_classes(narrow.thresholds, 3)
    assert not engine.submit(
        [engine.prepare(objdet.read_image(PHOTO))], settings
    )().max_activation.isfinite()
    assert_same([wide.predict(PHOTO)], [narrow.predict(PHOTO)])


def test_an_overflow_in_fp32_is_an_error():
    factors = {"body.classifier.weight": 1e30, "body.tower.1.weight": 1e30}
    model = Detector(scaled("retinanet_resnet50_mmdet", factors), Target("cpu", "fp32", "torch"))
    with pytest.raises(objdet.ObjdetError, match="NaN or infinite"):
        model.predict(PHOTO)


@pytest.mark.parametrize(
    "name, factor, count",
    [
        *((name, 1e25, 2) for name in FAMILIES),
        *((name, 1e6, 9) for name in ("detr_resnet50", "yolact_resnet50")),
        ("retinanet_resnet50_mmdet", float("nan"), 1),
    ],
)
def test_an_overflow_in_the_backbone_is_an_error(name, factor, count, backend):
    """Neither a ReLU nor pooling may turn it into an image with nothing in it."""
    backbone = [key for key in tiny_parts(name).weights if re.match(r"body\.backbone.*weight", key)]
    chain = [key for key in backbone if "shortcut" not in key and "offsets" not in key]
    model = Detector(
        scaled(name, dict.fromkeys(chain[:count], factor)), Target("cpu", "auto", backend)
    )
    with pytest.raises(objdet.ObjdetError, match="NaN or infinite"):
        model.predict(PHOTO)


@pytest.mark.parametrize("factor, count", [(1e25, 2), (1e6, 9)])
def test_an_overflow_in_a_network_from_transformers_is_an_error(factor, count, backend, tmp_path):
    pytest.importorskip("transformers")
    from testkit.transformers_models import SMALL, save_seeded

    save_seeded(SMALL["rt_detr_v2"], tmp_path, PHOTO)
    weights = load_file(tmp_path / "model.safetensors")
    convs = sorted(key for key in weights if "backbone" in key and weights[key].ndim == 4)
    for key in [key for key in convs if "shortcut" not in key][:count]:
        weights[key] *= factor
    save_file(weights, tmp_path / "model.safetensors")
    model = objdet.load(f"hf:{tmp_path}", device="cpu", backend=backend)
    with pytest.raises(objdet.ObjdetError, match="NaN or infinite"):
        model.predict(PHOTO)


def test_an_overflow_in_the_mask_rescorer_is_an_error():
    factors = {f"rescorer.convs.{index}.weight": 1e25 for index in (0, 1)}
    model = Detector(scaled("yolact_plus_resnet50", factors), Target("cpu", "auto", "torch"))
    with pytest.raises(objdet.ObjdetError, match="NaN or infinite"):
        model.predict(PHOTO)


def test_huge_activations_that_do_not_overflow_give_the_right_answer(backend):
    name = "retinanet_resnet50_mmdet"
    factors = {"body.backbone.stem.weight": 1e20, "body.backbone.stem.bias": 1e20}
    factors |= {f"body.backbone.stages.0.0.{conv}.weight": 1e-20 for conv in ("conv1", "shortcut")}
    model = Detector(scaled(name, factors), Target("cpu", "fp32", backend))
    assert_same([tiny_detector(name).predict(PHOTO)], [model.predict(PHOTO)])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_sound_network_is_not_suspected_of_overflow(name):
    assert not may_overflow(plain_engine(tiny_parts(name)).network)


def missing(*_):
    raise AttributeError("no such operator")


@pytest.mark.skipif(not onednn.supports(torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize(
    "operator, replacement",
    [
        ("_reorder_convolution_weight", missing),
        ("_get_mkldnn_serialized_md", missing),
        ("_convolution_pointwise_", missing),
        ("_reorder_linear_weight", missing),
        ("_linear_pointwise", lambda x, *_: x),
    ],
)
def test_plain_layers_stand_in_for_changed_private_operators(operator, replacement, monkeypatch):
    name = "mask_rcnn_resnet50_detectron2"
    expected = tiny_detector(name).predict(PHOTO)
    monkeypatch.setattr(torch.ops.mkldnn, operator, replacement)
    monkeypatch.setattr(onednn, "supports", cache(onednn.supports.__wrapped__))
    assert_same([expected], [tiny_detector(name).predict(PHOTO)])


@pytest.mark.skipif(not onednn.supports(torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize(
    "geometry", [{}, {"stride": 2}, {"stride": 3, "padding": 0}, {"dilation": 2, "groups": 2}]
)
def test_many_shapes_give_the_plain_answers_from_few_packed_weights(geometry):
    generator = torch.Generator().manual_seed(0)
    layer = Conv(32, 32, 3, "relu", **geometry)
    layer.weight = torch.randn(layer.weight.shape, generator=generator)
    layer.bias = torch.randn(32, generator=generator)
    fused = onednn.fuse(layer, torch.float32)
    for width in range(20, 45):
        x = torch.randn(2, 32, 9, width, generator=generator)
        torch.testing.assert_close(fused(x, None), layer(x), rtol=0, atol=1e-3)
    assert len(fused.packed.by_layout) <= 2


def test_a_batch_that_is_too_large_for_memory_is_split():
    model = tiny_detector("retinanet_resnet50_mmdet")
    expected = model.predict(PHOTO)

    def exhaust_memory(_, inputs):
        if len(inputs[0]) > 1:
            torch.empty(2**60, dtype=torch.uint8)

    model.pipeline.engine.network.register_forward_pre_hook(exhaust_memory)
    assert_same([expected] * 4, list(model.predict_many([PHOTO] * 4, batch_size=4)))
