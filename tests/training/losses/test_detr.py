import pytest
import torch

from objdet import specs
from objdet.models import build_network
from objdet.models.detr import QueryHeads
from objdet.training.losses import build_loss
from tests.training.losses.support import random_target

SPEC = specs.ModelSpec(
    network=specs.Detr(), preprocess=specs.Preprocess(size=None, filter="float"), classes=3
)


def outputs(layers, batch):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(layers, batch, 12, 4, generator=generator)
    boxes = torch.randn(layers, batch, 12, 4, generator=generator).sigmoid()
    return logits.requires_grad_(), boxes.requires_grad_()


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("counts", [(5, 0, 2), (0, 0, 0), (15, 1, 1)])
def test_the_loss_and_its_gradient_are_those_of_transformers(layers, counts):
    transformers = pytest.importorskip("transformers")
    from torchvision.ops import box_convert
    from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

    sizes = torch.tensor([[96.0, 64.0], [50.0, 64.0], [96.0, 40.0]])
    targets = [random_target(n, *map(int, sizes[i]), seed=i) for i, n in enumerate(counts)]
    labels = [
        {"class_labels": t.classes, "boxes": box_convert(t.boxes / s.repeat(2), "xyxy", "cxcywh")}
        for t, s in zip(targets, sizes, strict=True)
    ]
    logits, boxes = outputs(layers, 3)
    config = transformers.DetrConfig(num_labels=3, auxiliary_loss=True, decoder_layers=layers)
    expected, *_ = ForObjectDetectionLoss(
        logits[-1], labels, "cpu", boxes[-1], config, logits, boxes
    )

    heads = QueryHeads(logits.squeeze(0), boxes.squeeze(0))
    found = sum(build_loss(build_network(SPEC), SPEC)(heads, sizes, targets, None).values())
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, (logits, boxes)) for x in (found, expected))
    )


def test_outputs_that_are_not_finite_reach_the_loss():
    logits, boxes = outputs(1, 1)
    loss = build_loss(build_network(SPEC), SPEC)
    heads = QueryHeads(logits, boxes * torch.nan)
    assert loss(heads, torch.tensor([[64, 64]]), [random_target(2, 64, 64)], None)["box"].isnan()
