"""Each Triton kernel against its plain twin: in the interpreter, or on a GPU if there is one."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from objdet import specs
from objdet.ops import Ops, sampling
from objdet.ops.activations import ACTIVATIONS, add_and_activate
from objdet.ops.candidates import EMPTY
from objdet.ops.kernels import KERNELS, deform
from objdet.ops.kernels.epilogue import epilogue
from objdet.ops.kernels.preprocess import plan_resize, preprocess
from objdet.ops.resize import Normaliser, Placement, resize
from tests.folders import ROOT
from tests.ops import kernel_cases as cases

PLAIN = Ops()

# The interpreter computes with NumPy, which warns of the NaN that these tests are about.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("the kernels run on the GPU instead")
    return request.param


def filled(top):
    images = zip(*top, strict=True)
    return [[field[image[0] > EMPTY].tolist() for field in image] for image in images]


@pytest.mark.parametrize("operation", ["select", "select_per_class"])
@pytest.mark.parametrize(
    ("rows", "classes", "k"), [(90, 5, 20), (3000, 1, 64), (7, 3, 500), (40, 150, 9)]
)
@pytest.mark.parametrize("threshold", [-cases.INF, -0.25, 1.5, cases.INF])
def test_selection(device, operation, rows, classes, k, threshold):
    for seed, dtype in enumerate([torch.float32, torch.float16]):
        table = cases.score_table(seed, rows, classes).to(device, dtype)
        thresholds = torch.full((classes,), threshold, device=device)
        if seed:
            thresholds[1::3], thresholds[2::3] = cases.INF, 0.5
        arguments = table, thresholds, k
        actual = getattr(KERNELS, operation)(*arguments)
        assert filled(actual) == filled(getattr(PLAIN, operation)(*arguments))
        assert 0 <= actual.indices.min() <= actual.indices.max() < rows


@pytest.mark.parametrize("name", cases.CODINGS)
def test_decoding(device, name):
    arguments = cases.decoding(name, device)
    actual, expected = KERNELS.decode(*arguments), PLAIN.decode(*arguments)
    assert torch.equal(actual.scores, expected.scores)
    assert (expected.scores == EMPTY).any()
    assert_close(actual.boxes, expected.boxes, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("iou", [0.0, 0.25, 0.5, 1.0])
@pytest.mark.parametrize("limit", [1, 70, 1000])
def test_nms(device, fast, iou, limit):
    for found in [
        cases.crowd(limit),
        cases.chain(200),
        cases.ranked(cases.random_boxes(1, 2, 130)),
    ]:
        arguments = cases.on(device, found), torch.tensor(iou, device=device), limit, fast
        actual, expected = (
            [slots[slots >= 0].tolist() for slots in ops.nms(*arguments)]
            for ops in (KERNELS, PLAIN)
        )
        assert actual == expected


@pytest.mark.parametrize("method", ["linear", "gaussian", "naive"])
@pytest.mark.parametrize(("slots", "limit"), [(12, 20), (1100, 8)])
def test_soft_nms(device, method, slots, limit):
    found = cases.crowd(1, slots)
    # Few distinct scores, in no order, so that ties occur within and between tiles.
    scores = torch.randint(1, 40, found.scores.shape, generator=cases.generator(0)) / 40
    found = found._replace(
        scores=scores.where(found.scores > EMPTY, 0), boxes=found.boxes.nan_to_num()
    )
    least = torch.tensor([0.0, 0.3, 0.6], device=device)
    arguments = (
        cases.on(device, found),
        least.new_tensor(0.25),
        limit,
        specs.SoftNms(method=method),
        least,
    )
    actual, expected = (filled(ops.suppress_softly(*arguments)) for ops in (KERNELS, PLAIN))
    for (scores, *others), (expected_scores, *expected_others) in zip(
        actual, expected, strict=True
    ):
        assert scores == pytest.approx(expected_scores)
        assert others == expected_others


@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(0, True), (2, False)])
def test_roi_align(device, sampling_ratio, aligned):
    pooler = specs.Pooler(size=2, sampling_ratio=sampling_ratio, aligned=aligned, finest_size=8)
    arguments = *cases.pooling(device), pooler, 4
    assert_close(KERNELS.roi_align(*arguments), PLAIN.roi_align(*arguments))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("with_residual", "channels"), [(False, 8), (True, 8), (True, 5)])
def test_epilogue(device, activation, with_residual, channels):
    x, other = torch.randn(2, 2, 8, 17, 19, generator=cases.generator(0)).to(device)
    x[0, 0, 0, :3] = torch.tensor([cases.NAN, 100.0, -100.0])
    bias = torch.arange(channels, device=device) - 2.0
    residual = other[:, :channels] if with_residual else None
    expected = add_and_activate(x[:, :channels] + bias[:, None, None], residual, activation)
    assert_close(epilogue(x, bias, residual, activation), expected, equal_nan=True)


@pytest.mark.parametrize("filter", ["float", "opencv", "pillow", "torch"])
@pytest.mark.parametrize("size", [(37, 50), (9, 11), (45, 13), (37, 61), (1, 25), (18, 25)])
def test_preprocessing(device, filter, size):
    image = torch.randint(0, 256, (37, 50, 3), generator=cases.generator(0), dtype=torch.uint8)
    channels = "bgr" if size[0] % 2 else "rgb"
    rule, corner = (specs.Letterbox(height=1, width=1), (1, 2)) if size[1] % 2 else (None, (0, 0))
    spec = specs.Preprocess(size=rule, filter=filter, channels=channels)
    expected = torch.empty(size[0] + 2, size[1] + 3, 3)
    inner = Normaliser(spec).pad(expected, Placement((37, 50), size, expected.shape[:2], corner))
    Normaliser(spec)(resize(image, size, spec), inner)
    plan = plan_resize((37, 50), size, filter)
    arguments = plan._replace(table=plan.table.to(device)), corner, Normaliser(spec).to(device)
    actual = preprocess(image.to(device), *arguments, torch.full_like(expected, 9, device=device))
    assert_close(actual.cpu(), expected, rtol=0, atol=1e-5 if filter == "float" else 0)


@pytest.mark.parametrize(("stride", "groups", "fields"), [(1, 1, 27), (2, 1, 18), (1, 2, 27)])
def test_deformable_sampling(device, stride, groups, fields):
    rng = cases.generator(stride)
    features = torch.randn(2, 12, 7, 9, generator=rng)
    offsets = 3 * torch.randn(2, groups * fields, -(-7 // stride), -(-9 // stride), generator=rng)
    offsets[0, :4, 0, 0] = torch.tensor([1e12, -1e12, -1.0, 2.0])
    arguments = features.to(device), offsets.to(device), stride, groups
    assert_close(deform.deformed_patches(*arguments), sampling.deformed_patches(*arguments))


def test_every_kernel_compiles_for_every_generation(tmp_path):
    capabilities = ["75", "80", "86", "89", "90", "100", "120"]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    compiled = subprocess.run(
        [sys.executable, "-m", "tests.ops.compile_kernels", *capabilities],
        env=environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert compiled.returncode == 0, compiled.stderr
    kernels = [
        "_write_keys",
        "_read_keys",
        "_decode",
        "_nms",
        "_soft_nms",
        "_pool",
        "_epilogue",
        "_preprocess",
        "_deform",
    ]
    expected = {f"{kernel}:{capability}" for kernel in kernels for capability in capabilities}
    assert set(compiled.stdout.split()) == expected
