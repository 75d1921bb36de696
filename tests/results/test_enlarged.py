import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from objdet.results.enlarged import enlarged_mask


@pytest.mark.parametrize("zoom", [1, 3, 8])
@pytest.mark.parametrize("resized", [(3, 2), (40, 61), (99, 150), (301, 149), (700, 900)])
@pytest.mark.parametrize("level", [-9, -2, 0, 9], ids=["empty", "sparse", "half", "full"])
def test_a_mask_is_its_logits_resized_twice(zoom, resized, level):
    logits = torch.randn(9, 13, generator=torch.Generator().manual_seed(zoom + resized[0])) + level
    enlarged = F.interpolate(logits[None, None], scale_factor=zoom, mode="bilinear")
    values = F.interpolate(enlarged, resized, mode="bilinear")[0, 0]
    values = F.pad(values, (0, 150, 0, 100), value=-1)[:100, :150].numpy()
    mask = pickle.loads(pickle.dumps(enlarged_mask(logits.numpy(), zoom, resized, 150, 100)))
    assert np.array_equal(*(x[abs(values) > 1e-4] for x in (mask.to_numpy(), values > 0)))
