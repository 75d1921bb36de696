import pytest
import torch

from objdet import specs
from objdet.models import build_network
from objdet.models.yolov2 import YoloV2Heads
from objdet.nn.heads import Computed
from objdet.ops.boxes import decode
from objdet.ops.candidates import TopK
from objdet.training.losses import build_loss
from objdet.training.losses.encoding import encode
from objdet.training.losses.matching import (
    BACKGROUND,
    IGNORED,
    Matcher,
    Sampler,
    all_best_anchors,
    distinct_anchors,
)
from objdet.zoo.manifest import find_model
from tests.training.losses.support import grid_of, random_target


@pytest.mark.parametrize(
    ("positives", "negatives", "drawn"), [(50, 50, (4, 12)), (1, 50, (1, 15)), (50, 2, (4, 2))]
)
def test_the_sampler_caps_the_positives_and_fills_up_with_background(positives, negatives, drawn):
    assigned = torch.tensor([0] * positives + [IGNORED] * 9 + [BACKGROUND] * negatives)
    first, again, other = (
        Sampler(16, 0.25)(assigned, torch.Generator().manual_seed(seed)) for seed in (0, 0, 1)
    )
    assert assigned[first].tolist() == [0] * drawn[0] + [BACKGROUND] * drawn[1]
    assert first.unique().tolist() == again.tolist() != other.tolist()


def test_an_object_that_touches_no_anchor_rescues_none():
    anchors = torch.tensor([[0.0, 0.0, 9.0, 9.0], [9.0, 0.0, 18.0, 9.0]])
    assigned = Matcher(0.4, 0.5, all_best_anchors)(anchors[:1] + 50, anchors)
    assert assigned.tolist() == [BACKGROUND] * 2


def test_rivals_for_an_anchor_move_on_until_none_is_left():
    ious = torch.tensor([[0.3, 0.2], [0.4, 0.1], [0.35, 0.25]])
    assert distinct_anchors(ious).tolist() == [1, 2]


def test_decoding_undoes_encoding():
    coder = specs.BoxCoder(scale=(0.1, 0.2, 0.3, 0.4), shift=(0.4, -0.3, 0.2, -0.1), clip=False)
    boxes, references = (random_target(9, 200, 100, seed=seed).boxes for seed in (0, 1))
    top = TopK(torch.ones(1, 9), torch.arange(9)[None], torch.zeros(1, 9))
    found = decode(top, encode(boxes, references, coder)[None], references[None], coder, None)
    torch.testing.assert_close(found.boxes[0], boxes, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("count", "delta", "box"), [(0, 0.0, 0.0), (1, 200.0, torch.nan)])
def test_yolov2_takes_an_empty_batch_and_shows_an_overflow(count, delta, box):
    spec = find_model("yolov2_darknet19").spec.replace(classes=3)
    logits = torch.zeros(1, 20, 4)
    deltas = Computed(torch.full((1, 20, 4), delta))
    heads = YoloV2Heads(grid_of(spec, 64, 64), logits[..., 1:], logits[..., :1], deltas)
    targets = [random_target(count, 64, 64)]
    terms = build_loss(build_network(spec), spec)(heads, torch.full((1, 2), 64.0), targets, None)
    assert terms["objectness"].item() == pytest.approx(20 * 0.693147)
    assert terms["box"].item() == pytest.approx(box, nan_ok=True)
