import pytest
import torch

from objdet.nn.transformer import Attend
from objdet.runtime import attention, onednn

pytestmark = pytest.mark.skipif(not onednn.supports(torch.bfloat16), reason="needs oneDNN's bf16")


def inputs(queries, keys, gain):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, count, 32).bfloat16() for count in (queries, keys, keys))
    return q * gain, k + 20, v


def fused_and_plain():
    fused = Attend(heads=2)
    fused.fused = attention.attend
    return fused, Attend(heads=2)


@pytest.mark.parametrize(("queries", "keys", "gain"), [(130, 1, 1), (201, 333, 0.01), (801, 90, 4)])
def test_it_is_close_to_fp32_even_with_large_logits(queries, keys, gain, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_LOGITS", 50_000)
    fused, plain = fused_and_plain()
    tensors = inputs(queries, keys, gain)
    expected = plain(*(x.float() for x in tensors))
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    assert (fused(*tensors) - expected).std() < 0.01 * expected.std()


@pytest.mark.parametrize("gain", [30, 1e4, float("nan")])
def test_logits_that_spread_too_far_are_left_to_pytorch(gain):
    fused, plain = fused_and_plain()
    q, k, v = inputs(150, 200, 1)
    q[1, 77] *= gain
    torch.testing.assert_close(fused(q, k, v), plain(q, k, v), rtol=0, atol=0, equal_nan=True)
