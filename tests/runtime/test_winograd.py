"""Winograd's convolution against PyTorch's."""

import pytest
import torch
from torch.nn import functional as F

from objdet.nn.layers import Conv, nchw
from objdet.ops.activations import add_and_activate
from objdet.runtime import heap, onednn, winograd

# Of the output's deviation. The direct form's are 4e-7 and 3e-3.
ERRORS = {torch.float32: 2e-6, torch.bfloat16: 6e-3}


@pytest.fixture(params=ERRORS, ids=str)
def dtype(request):
    if not onednn.supports(request.param):
        pytest.skip("needs oneDNN")
    return request.param


def seeded(dtype, inputs=128, outputs=136, activation="relu", **geometry):
    """A fused layer, and its fp32 tensors."""
    generator = torch.Generator().manual_seed(0)
    layer = Conv(inputs, outputs, 3, activation, **geometry)
    weight = layer.weight = torch.randn(layer.weight.shape, generator=generator) / 30
    bias = layer.bias = torch.randn(outputs, generator=generator)
    layer.fused = onednn.fuse(layer, dtype)
    layer.bias = bias.to(dtype)
    return layer, weight, bias


def noise(dtype, *nhwc_shape):
    return nchw(torch.randn(nhwc_shape, generator=torch.Generator().manual_seed(1))).to(dtype)


@pytest.mark.parametrize(
    ("batch", "height", "width"),
    [(1, 35, 33), (2, 86, 101), (3, 26, 27), (130, 7, 7), (1, 3, 1900), (1, 701, 6)],
    ids=["one strip", "strips", "images", "regions", "wide", "tall"],
)
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_it_gives_the_direct_answer(dtype, batch, height, width, activation):
    layer, weight, bias = seeded(dtype, activation=activation)
    fast, x = winograd.Winograd(layer.fused), noise(dtype, batch, height, width, 128)
    residual = noise(dtype, batch, height, width, 136) if activation == "silu" else None
    sums = F.conv2d(x.float(), weight, bias, padding=1)
    expected = add_and_activate(sums, residual, activation)
    is_cramped = dtype == torch.bfloat16 and 7 in (height, width)
    assert fast.pays_on(x.shape) or is_cramped or height == 3
    errors = (fast(x, residual) - expected).abs() / expected.std()
    assert errors.square().mean().sqrt() < ERRORS[dtype]
    assert errors.max() < 15 * ERRORS[dtype]


def test_an_image_takes_one_way_whatever_its_batch(dtype):
    fast = winograd.Winograd(seeded(dtype)[0].fused)
    for side in range(2, 40):
        assert len({fast.pays_on((batch, 128, side, side)) for batch in (1, 2, 32)}) == 1


@pytest.mark.skipif(not onednn.supports(torch.float32), reason="needs oneDNN")
def test_only_plain_wide_layers_take_it_and_the_narrowest_first(monkeypatch):
    others = [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"inputs": 32}]
    settings = [{"inputs": 256}, {}, {"inputs": 64}, *others]
    layers = [seeded(torch.float32, **each)[0] for each in settings]
    monkeypatch.setattr(winograd.layer, "MAX_WEIGHT_BYTES", 36 * 4 * 136 * (128 + 64 + 255))
    winograd.speed_up(layers)
    taken = [isinstance(layer.fused, winograd.Winograd) for layer in layers]
    assert taken == [False, True, True] + [False] * len(others)


def test_a_large_map_is_recycled_only_once_no_view_of_it_is_left():
    shape = (heap.LARGE_BYTES // 4,)
    view = heap.empty(shape, torch.float32).fill_(1)[5:]
    address = view.data_ptr() - 20
    others = [heap.empty(shape, torch.float32).fill_(2) for _ in range(3)]
    assert bool((view == 1).all())
    del view
    # Earlier tests may have left other blocks to spare.
    again = [heap.empty(shape, torch.float32) for _ in range(22)]
    assert address in [each.data_ptr() for each in again]
    assert all(other.data_ptr() % 64 == 0 for other in others)
