import copy

import pytest
import torch

from objdet import specs
from objdet.models import build_network
from objdet.training.losses import build_loss
from objdet.training.losses.detr import relative_boxes
from objdet.training.losses.transformers import with_classes
from tests.training.losses.support import random_target

transformers = pytest.importorskip("transformers")

from testkit.transformers_models import SMALL  # noqa: E402

SIDE = 64
SIZES = torch.full((2, 2), float(SIDE))
IMAGES = torch.randn(2, SIDE, SIDE, 3, generator=torch.Generator().manual_seed(0))
NARROW = {"d_model": 32, "decoder_ffn_dim": 32, "num_queries": 8}
HYBRID = {"encoder_hidden_dim": 32, "encoder_ffn_dim": 32, "decoder_in_channels": [32] * 3}
CHANGES = {
    "detr": {"encoder_ffn_dim": 32},
    "rt_detr_v2": HYBRID,
    "d_fine": SMALL["rt_detr_v2"][1] | HYBRID,
    "rf_detr": {"group_detr": 2},
    "rf_detr_seg": {"group_detr": 2},
}


@pytest.fixture(scope="module", params=CHANGES)
def original(request):
    """A model of four classes, and its spec and weights, in which the second is not reported."""
    name, settings, *_ = SMALL[request.param]
    kind = getattr(transformers, name)
    settings = copy.deepcopy(settings | CHANGES[request.param] | NARROW)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind(kind.config_class(**settings, num_labels=4))
    network = specs.Transformers(
        config=model.config.to_json_string(use_diff=False),
        outputs=(0, 2, 3),
        activation="softmax" if request.param == "detr" else "sigmoid",
        masks="Segmentation" in name,
    )
    preprocess = specs.Preprocess(size=specs.Stretch(height=SIDE, width=SIDE), filter="float")
    spec = specs.ModelSpec(network=network, preprocess=preprocess, classes=3)
    return model, spec, {f"wrapped.{key}": x.clone() for key, x in model.state_dict().items()}


def loss_for(spec, weights):
    network = build_network(spec)
    network.load_unadapted(weights)
    return build_loss(network, spec)


def total(loss, targets, images=IMAGES):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        heads = loss.heads(images, SIZES, targets)
    return loss(heads, SIZES, targets, torch.Generator().manual_seed(0))["total"]


def targets_of(*counts):
    return [random_target(count, SIDE, SIDE, seed=count) for count in counts]


def test_the_loss_is_the_models_own(original):
    model, spec, weights = original
    targets = targets_of(3, 1)
    labels = [
        {
            "class_labels": torch.tensor([0, 2, 3])[target.classes],
            "boxes": relative_boxes(target, SIZES[0]),
            "masks": target.masks.float(),
        }
        for target in targets
    ]
    for module in model.modules():
        module.training = not isinstance(module, torch.nn.BatchNorm2d)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = model(pixel_values=IMAGES.permute(0, 3, 1, 2), labels=labels).loss
    loss = loss_for(spec, weights)
    # Masks are compared at random points.
    tolerance = 0.05 if spec.network.masks else 1e-4
    assert total(loss, targets).item() == pytest.approx(expected.item(), rel=tolerance)
    torch.testing.assert_close(dict(loss.network.state_dict()), weights, atol=0, rtol=0)


def test_new_classes_train_under_autocast_with_or_without_objects(original):
    loss = loss_for(*with_classes(*original[1:], [None, 1, None]))
    bare = [target._replace(masks=None) for target in targets_of(2, 0)]
    for targets in (targets_of(3, 0), targets_of(0, 0), bare):
        with torch.autocast("cpu", torch.bfloat16):
            found = total(loss, targets)
        assert found.dtype == torch.float32 and found.isfinite()
        found.backward()
    assert all(x.grad.isfinite().all() for x in loss.network.parameters() if x.grad is not None)
    assert not total(loss, targets_of(1, 1), IMAGES * torch.nan).isfinite()


def test_classes_that_are_kept_answer_as_before_in_inference(original):
    _, spec, weights = original
    # The models choose queries by their best class, so all four are kept.
    spec = spec.replace(network=spec.network.replace(outputs=(3, 2, 1, 0)), classes=4)
    before = loss_for(spec, weights).network.heads(IMAGES).logits
    spec, weights = with_classes(spec, weights, [0, 2, 1, 3, 0])
    network = build_network(spec)
    network.load(loss_for(spec, weights).network.state_dict())
    after = network.heads(IMAGES).logits
    expected = torch.cat([before[..., [3, 1, 2, 0, 3]], before[..., 4:]], dim=-1)
    torch.testing.assert_close(after, expected, atol=1e-4, rtol=1e-4)
