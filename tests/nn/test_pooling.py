import pytest
import torch
from torch.nn import functional as F

from objdet.nn.pooling import pool_after_relu


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (9, 4), (12, 12)])
def test_bf16_is_pooled_as_by_pytorch(size):
    x = torch.randn(2, 5, *size, generator=torch.Generator().manual_seed(0)).relu()
    x = x.to(torch.bfloat16, memory_format=torch.channels_last)
    before = x.clone()
    assert torch.equal(pool_after_relu(x), F.max_pool2d(x, 3, stride=2, padding=1))
    assert torch.equal(x, before)
