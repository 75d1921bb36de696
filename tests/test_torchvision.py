"""The torchvision models against torchvision's own classes, run live."""

import re

import pytest
import torch

import objdet
from tests import torchvision_models
from tests.parity import assert_faithful, assert_same
from tests.seeded_models import PHOTOS

SIZE = {"min_size": 400, "max_size": 666}
PLAIN = {"image_size": 400, "device": "cpu", "precision": "fp32", "backend": "torch"}


def as_first_published(tensors):
    """The key names of the first version's files, whose frozen norms count no batches."""
    for old, new in [
        (r"(inner_blocks|layer_blocks)\.(\d)\.0\.", r"\1.\2."),
        (r"rpn\.head\.conv\.0\.0\.", "rpn.head.conv."),
        (r"mask_head\.(\d)\.0\.", lambda match: f"mask_head.mask_fcn{int(match[1]) + 1}."),
        (r"_head\.conv\.(\d)\.0\.", lambda match: f"_head.conv.{2 * int(match[1])}."),
    ]:
        tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    return {key: tensor for key, tensor in tensors.items() if "num_batches" not in key}


@pytest.mark.parametrize("name", torchvision_models.BUILDERS)
def test_agrees_with_torchvision(name, tmp_path):
    peer = torchvision_models.seeded(name, **SIZE)
    torch.save(peer.state_dict(), tmp_path / "seeded.pth")
    model = objdet.load(name, weights=tmp_path / "seeded.pth", **PLAIN)
    assert model.labels == tuple(f"class_{index}" for index in range(90))
    pairs = [
        (torchvision_models.detections(peer, photo, 0.3), model.predict(photo))
        for photo in PHOTOS.values()
    ]
    assert assert_faithful(pairs, 0.3).matched > 20

    if "v2" not in name:
        # Moving epsilon into the variances changes nothing only if objdet then adds none.
        tensors = as_first_published(peer.state_dict())
        for key in [key for key in tensors if key.endswith("running_var")]:
            gain = key.replace("running_var", "weight")
            tensors[key], tensors[gain] = (tensors[key] + 1e-5) * 1e-4, tensors[gain] * 1e-2
        torch.save(tensors, tmp_path / "old.pth")
        old = objdet.load(name, weights=tmp_path / "old.pth", **PLAIN)
        assert_same([pairs[0][1]], [old.predict(PHOTOS["landscape.jpg"])])
