import pytest
import torch

from objdet.ops.roi_align import roi_align
from objdet.specs import Pooler
from objdet.training.losses.pooling import roi_align_by_kind
from tests.training.losses.support import random_target


@pytest.mark.parametrize("pooler", [Pooler(), Pooler(sampling_ratio=2, aligned=False)])
def test_training_pools_what_inference_does(pooler):
    generator = torch.Generator().manual_seed(0)
    maps = [torch.randn(2, side, side, 2, generator=generator) for side in (128, 64, 32, 16)]
    boxes = random_target(40, 512, 512).boxes.view(2, 20, 4)
    torch.testing.assert_close(
        roi_align_by_kind(maps, boxes, pooler, 4), roi_align(maps, boxes, pooler, 4)
    )
