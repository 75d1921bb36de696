import pytest
import torch
import torchvision
from torch.testing import assert_close

from objdet.ops.roi_align import pyramid_levels, roi_align
from objdet.specs import Pooler
from tests.ops import kernel_cases as cases


@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(0, True), (2, False)])
def test_training_pools_what_inference_does_with_torchvisions_gradients(sampling_ratio, aligned):
    maps, boxes = cases.pooling()
    pooler = Pooler(size=3, sampling_ratio=sampling_ratio, aligned=aligned, finest_size=8)
    inferred = roi_align(maps, boxes, pooler, 4)
    pooled = roi_align([level.requires_grad_() for level in maps], boxes, pooler, 4)
    assert_close(pooled, inferred)

    upstream = torch.randn(pooled.shape, generator=cases.generator(0))
    levels = pyramid_levels(boxes, pooler)
    for level, gradient in enumerate(torch.autograd.grad(pooled, maps, upstream)):
        own = [row[chosen] for row, chosen in zip(boxes, levels == level, strict=True)]
        expected = torchvision.ops.roi_align(
            maps[level].permute(0, 3, 1, 2), own, 3, 1 / (4 << level), sampling_ratio, aligned
        )
        share = upstream[levels.flatten() == level].permute(0, 3, 1, 2)
        assert gradient.any()
        assert_close(gradient, torch.autograd.grad(expected, maps[level], share)[0])
