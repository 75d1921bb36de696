"""Whole networks under their losses, in every convention that a spec can hold."""

import pytest
import torch

from objdet import specs
from objdet.errors import ObjdetError
from objdet.models import build_network
from objdet.models.base import Request
from objdet.nn.heads import Computed, Deferred
from objdet.ops import Ops
from objdet.ops.boxes import pairwise_iou
from objdet.training.losses import Target, build_loss
from objdet.training.losses.matching import Sampler
from testkit.seeded_models import seeded_parts, tiny_parts
from tests.training.losses.support import random_target

SIDE = 64
# SSD's and YOLOv2's layers cannot be shrunk, so their losses are tested on made-up outputs.
SMALL = [
    "detr_resnet50",
    "mask_rcnn_resnet50_detectron2",
    "retinanet_resnet50_mmdet",
    "yolact_plus_resnet50",
]


def trainable(parts):
    network = build_network(parts.spec)
    weights = {key: tensor.clone().requires_grad_() for key, tensor in parts.weights.items()}
    network.load(weights)
    return build_loss(network, parts.spec), weights


def batch(counts, side=SIDE):
    images = torch.randn(len(counts), side, side, 3, generator=torch.Generator().manual_seed(0))
    targets = [random_target(count, side, side, seed=i) for i, count in enumerate(counts)]
    return images, torch.full((len(counts), 2), float(side)), targets


def terms_of(loss, images, sizes, targets, seed=0):
    heads = loss.heads(images, sizes, targets)
    return loss(heads, sizes, targets, torch.Generator().manual_seed(seed))


def small_loss(name):
    """With a re-scorer cut to fit small images."""
    loss, weights = trainable(tiny_parts(name))
    if rescorer := getattr(loss.network, "rescorer", None):
        for conv in rescorer.convs:
            conv.padding = 1
    return loss, weights


@pytest.mark.parametrize("name", SMALL)
def test_under_autocast_terms_are_fp32_and_every_tensor_has_a_gradient(name):
    loss, weights = small_loss(name)
    with torch.autocast("cpu", torch.bfloat16):
        terms = terms_of(loss, *batch([3, 0]))
    assert {(term.dtype, term.shape) for term in terms.values()} == {(torch.float32, ())}
    assert all(0 < term < torch.inf for term in terms.values())
    sum(terms.values()).backward()
    weights |= dict(loss.named_parameters())
    assert [key for key, tensor in weights.items() if tensor.grad is None] == []
    assert not set(loss.state_dict()) & set(loss.network.state_dict())


@pytest.mark.parametrize("name", SMALL)
def test_a_batch_with_nothing_to_find_has_a_finite_loss(name):
    loss, weights = small_loss(name)
    images, sizes, (empty, crowd, flat) = batch([0, 1, 1])
    crowd = crowd._replace(crowds=~crowd.crowds)
    flat = flat._replace(boxes=torch.tensor([[5.0, 5.0, 5.0, 30.0]]))
    terms = terms_of(loss, images, sizes, [empty, crowd, flat])
    assert terms["box"] == 0
    total = sum(terms.values())
    total.backward()
    assert 0 < total < torch.inf
    assert all(x.grad.isfinite().all() for x in weights.values() if x.grad is not None)


@pytest.mark.parametrize("name", SMALL)
def test_an_overflow_reaches_the_loss(name):
    images, sizes, targets = batch([2, 0])
    assert sum(terms_of(small_loss(name)[0], images * torch.nan, sizes, targets).values()).isnan()


@pytest.mark.parametrize("name", ["mask_rcnn_resnet50_detectron2", "yolact_plus_resnet50"])
def test_images_without_masks_train_boxes_alone(name):
    loss, _ = small_loss(name)
    images, sizes, targets = batch([2, 1])
    bare = [target._replace(masks=None) for target in targets]
    whole, none, some = (
        terms_of(loss, images, sizes, given) for given in (targets, bare, [bare[0], targets[1]])
    )
    assert none["mask"] == 0 < some["mask"] != whole["mask"]
    assert none["box"] == some["box"] == whole["box"]


def test_yolact_estimates_the_mask_term_from_a_sample():
    loss, _ = small_loss("yolact_plus_resnet50")
    whole = terms_of(loss, *batch([4]))["mask"].item()
    loss.masks_per_image = 3
    first, again, other = (terms_of(loss, *batch([4]), seed)["mask"].item() for seed in (0, 0, 1))
    assert first == again != other
    assert first == pytest.approx(whole, rel=0.3)


def test_a_tower_run_only_at_the_positives_has_the_gradient_of_the_whole_map():
    loss, weights = trainable(tiny_parts("retinanet_resnet50_mmdet"))
    images, sizes, targets = batch([3, 0, 1])
    heads = loss.heads(images, sizes, targets)
    assert isinstance(heads.deltas, Deferred)
    tensors = [weights[key] for key in weights if key.startswith(("deltas", "body.neck.lat"))]
    gradients = []
    for deltas in (heads.deltas, Computed(heads.deltas.dense())):
        box = loss(heads._replace(deltas=deltas), sizes, targets, None)["box"] * loss.normaliser
        gradients.append(torch.autograd.grad(box, tensors, retain_graph=True))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def unusual(spec):
    """Sigmoid scores, shifted deltas, and one box and one mask for all classes."""
    network = spec.network
    coder = specs.BoxCoder(scale=(0.2, 0.1, 0.3, 0.4), shift=(0.1, -0.1, 0.2, 0.0))
    return network.replace(
        rpn=network.rpn.replace(coder=coder),
        box_head=network.box_head.replace(activation="sigmoid", class_agnostic=True, coder=coder),
        mask_head=network.mask_head.replace(class_agnostic=True),
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("retinanet_resnet50_mmdet", None),
        ("retinanet_resnet50_torchvision", None),
        ("mask_rcnn_resnet50_torchvision", None),
        ("mask_rcnn_resnet50_mmdet", unusual),
    ],
)
def test_what_the_loss_teaches_is_what_decoding_finds(name, change):
    spec = tiny_parts(name).spec
    spec = spec.replace(network=change(spec) if change else spec.network, unused_classes=2)
    parts = seeded_parts(name, spec)
    for key in parts.weights:
        if "classifier" in key or "deltas" in key or "mask_logits" in key:
            parts.weights[key] *= 0.1
    if isinstance(spec.network, specs.RetinaNet):
        parts.weights["body.classifier.bias"] -= 4
    loss, weights = trainable(parts)
    loss.top_k, loss.proposals, loss.region_sampler = 30, 30, Sampler(64, 0.5)

    boxes = torch.tensor([[4.0, 6.0, 30.0, 40.0], [34.0, 30.0, 60.0, 58.0]])
    masks = torch.zeros(2, SIDE, SIDE, dtype=torch.bool)
    masks[0, 6:23, 4:30] = masks[1, 30:58, 34:47] = True
    target = Target(boxes, torch.tensor([2, 0]), torch.zeros(2, dtype=torch.bool), masks)
    images, sizes, _ = batch([0])
    optimiser = torch.optim.Adam(weights.values(), fused=True)
    for step, rate in enumerate(torch.linspace(2e-3, 0, 90).tolist()):
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        sum(terms_of(loss, images, sizes, [target], step).values()).backward()
        optimiser.step()

    request = Request(sizes, torch.full((3,), 0.3), torch.tensor(0.3), torch.tensor(0.3))
    with torch.no_grad():
        found = loss.network(images, request, 2, Ops())
    order = found.classes[0].argsort(descending=True)
    assert found.classes[0, order].tolist() == [2, 0]
    assert pairwise_iou(found.boxes[0, order], boxes).diagonal().min() > 0.8
    if found.masks is not None:
        upper, left = found.masks[0, order]
        assert upper[:12].mean() > 0.7 > 0.3 > upper[16:].mean()
        assert left[:, :12].mean() > 0.7 > 0.3 > left[:, 16:].mean()


def test_another_family_is_refused_by_name():
    spec = tiny_parts("detr_resnet50").spec
    yolos = specs.Transformers(config='{"model_type": "yolos"}', outputs=(0,), activation="softmax")
    with pytest.raises(ObjdetError, match=r"cannot train yolos.*it trains DETR"):
        build_loss(None, spec.replace(network=yolos))
