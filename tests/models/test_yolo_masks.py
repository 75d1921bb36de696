import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from objdet.results.letterbox import letterboxed_mask
from testkit.plain_yolo import plain_mask
from testkit.seeded_models import PHOTOS
from testkit.yolo_models import tiny_yolo
from tests.folders import ROOT


@pytest.mark.parametrize("longest", [4, 20, 90, 400])
def test_masks_follow_the_plain_steps(longest):
    chance, wrong, total, empty = np.random.RandomState(longest), 0, 0, 0
    for _ in range(150):
        photo = tuple(chance.randint(1, longest + 1, 2).tolist())
        size = [max(1, round(side * 64 / max(photo))) for side in photo]
        canvas = tuple(side + -side % 32 for side in size)
        down, across = canvas[0] - size[0], canvas[1] - size[1]
        top, left = down // 2, across // 2
        logits = chance.normal(chance.uniform(-2, 1), 1, np.array(canvas) // 4).astype(np.float32)
        corners = np.sort(chance.uniform(-0.2, 1.2, (2, 2)).clip(0, 1), 0) * photo[::-1]
        box = corners.flatten().astype(np.float32)

        padding = left, across - left, top, down - top
        expected = plain_mask(torch.from_numpy(logits), box, photo, padding)
        mask = letterboxed_mask(logits, box, photo, canvas, (top, left, *size))
        assert (mask is not None) == expected.any(), (photo, box)
        wrong += 0 if mask is None else (mask.to_numpy() != expected).sum()
        total, empty = total + expected.sum(), empty + (mask is None)
    assert 0 < empty < 140
    assert wrong <= 1e-5 * total


def test_masks_are_unpickled_and_drawn_without_torch():
    result = tiny_yolo().predict(PHOTOS["landscape.jpg"])
    program = """
import pickle, sys
sys.modules["torch"] = None
print([mask.area for mask in pickle.load(sys.stdin.buffer).masks])
"""
    command, pickled = [sys.executable, "-c", program], pickle.dumps(result)
    printed = subprocess.check_output(command, input=pickled, cwd=ROOT)
    assert printed.decode().strip() == str([mask.area for mask in result.masks])
