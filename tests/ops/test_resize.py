import numpy as np
import pytest
import torch
from torch.nn import functional as F

import objdet
from objdet import specs
from objdet.models.base import Network
from objdet.ops.resize import resize, resized_size
from objdet.runtime.engine import Engine
from objdet.zoo.manifest import find_model
from testkit.seeded_models import PHOTOS, REFERENCE, recording

SIZES = [(30, 41), (97, 131), (200, 333), (1, 500), (50, 65)]
NOISE = np.random.RandomState(0).randint(0, 256, (100, 130, 3), dtype=np.uint8)
ZOO_CASES = sorted(
    case.name for case in (REFERENCE / "cases").iterdir() if "custom" not in case.name
)


def resized(size, filter):
    return resize(torch.from_numpy(NOISE), size, specs.Preprocess(size=None, filter=filter))


@pytest.mark.parametrize("case", ZOO_CASES)
def test_the_input_is_the_recorded_one(case):
    spec, probe = find_model(case).spec, recording(case)["probes"]["input"]
    engine = Engine(Network(spec), spec.preprocess, torch.device("cpu"))
    pixels = objdet.read_image(PHOTOS["landscape.jpg"])
    batch = engine.collate([engine.prepare(pixels)]).permute(0, 3, 1, 2)
    assert list(batch.shape) == probe["shape"]
    statistics = [batch.double().mean().item(), batch.double().std().item()]
    assert statistics == pytest.approx([probe["mean"], probe["std"]], rel=1e-5, abs=2e-5)
    assert batch.flatten()[:6].tolist() == pytest.approx(probe["first"], abs=1e-4)


@pytest.mark.parametrize("size", SIZES)
def test_the_opencv_filter_is_exact(size):
    cv2 = pytest.importorskip("cv2")
    assert np.array_equal(resized(size, "opencv"), cv2.resize(NOISE, size[::-1]))


@pytest.mark.parametrize("size", SIZES)
def test_the_float_filter_is_interpolate(size):
    planes = torch.from_numpy(NOISE).permute(2, 0, 1)[None].float()
    expected = F.interpolate(planes, size, mode="bilinear")[0].permute(1, 2, 0)
    torch.testing.assert_close(resized(size, "float"), expected, rtol=0, atol=0.01)


def sizes_to_try():
    drawn = np.random.RandomState(0).randint(20, 5000, (500, 2)).tolist()
    return [*drawn, (500, 1000), (800, 800), (427, 640), (800, 1334), (3000, 4000)]


def test_sizes_follow_transformers():
    transforms = pytest.importorskip("transformers.image_transforms")
    spec = find_model("detr_resnet50").spec.preprocess
    for size in sizes_to_try():
        assert resized_size(spec, *size) == transforms.get_size_with_aspect_ratio(size, 800, 1333)


def test_sizes_follow_torchvision():
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    transform = GeneralizedRCNNTransform(800, 1333, [0] * 3, [1] * 3).eval()
    spec = find_model("mask_rcnn_resnet50_torchvision").spec.preprocess
    for size in sizes_to_try()[-40:]:
        expected, _ = transform.resize(torch.empty(1, *size))
        assert resized_size(spec, *size) == expected.shape[1:]
