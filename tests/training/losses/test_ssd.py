from types import SimpleNamespace

import pytest
import torch
from torchvision.models.detection._utils import BoxCoder, SSDMatcher
from torchvision.models.detection.ssd import SSD
from torchvision.ops import box_iou

from objdet.models import build_network
from objdet.models.ssd import SsdHeads
from objdet.nn.heads import Computed
from objdet.training.losses import build_loss
from objdet.training.losses.dense import anchor_boxes
from objdet.zoo.manifest import find_model
from tests.training.losses.support import by_level, grid_of, random_target


@pytest.mark.parametrize("counts", [(6, 0, 1), (0, 0, 0), (40, 2, 2)])
def test_the_loss_and_its_gradient_are_torchvisions(counts):
    spec = find_model("ssd300_vgg16_mmdet").spec.replace(classes=3, unused_classes=1)
    grid = grid_of(spec, 300, 300)
    anchors, generator = anchor_boxes(grid), torch.Generator().manual_seed(0)
    logits = torch.randn(3, 8732, 5, generator=generator).requires_grad_()
    deltas = torch.randn(3, 8732, 4, generator=generator).requires_grad_()
    targets = [random_target(count, 300, 300, seed=i) for i, count in enumerate(counts)]

    matches = [
        SSDMatcher(0.5)(box_iou(target.boxes, anchors)) if count else torch.full((8732,), -1)
        for target, count in zip(targets, counts, strict=True)
    ]
    # Its background comes first.
    expected = SSD.compute_loss(
        SimpleNamespace(box_coder=BoxCoder((10.0, 10.0, 5.0, 5.0)), neg_to_pos_ratio=3.0),
        [{"boxes": target.boxes, "labels": target.classes + 1} for target in targets],
        {"bbox_regression": deltas, "cls_logits": logits.roll(1, dims=2)},
        [anchors] * 3,
        matches,
    )

    loss = build_loss(build_network(spec), spec)
    assert all(map(torch.equal, matches, (loss.matcher(t.boxes, anchors) for t in targets)))
    heads = SsdHeads(grid, by_level(logits, grid), Computed(deltas))
    found = loss(heads, torch.full((3, 2), 300.0), targets, generator)
    torch.testing.assert_close(found["class"], expected["classification"])
    torch.testing.assert_close(found["box"], expected["bbox_regression"])
    gradients = (torch.autograd.grad(sum(x.values()), (logits, deltas)) for x in (found, expected))
    torch.testing.assert_close(*gradients)
