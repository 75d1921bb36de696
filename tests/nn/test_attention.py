import pytest
import torch

from objdet.nn.transformer import attend


@pytest.mark.parametrize(("queries", "keys"), [(7, 30), (801, 900)])
def test_attention_in_bf16_is_close_to_fp32_even_with_large_logits(queries, keys):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, count, 32).bfloat16() for count in (queries, keys, keys))
    k += 20
    expected = attend(q.float(), k.float(), v.float(), heads=2)
    assert (attend(q, k, v, heads=2) - expected).std() < 0.01 * expected.std()
