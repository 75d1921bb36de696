"""The plain operations against torchvision's and against brute force."""

import pytest
import torch
import torchvision
from torch.nn import functional as F
from torch.testing import assert_close

from objdet import specs
from objdet.ops import Ops
from objdet.ops.anchors import AnchorGrid, anchors_at
from objdet.ops.candidates import EMPTY, TopK
from objdet.ops.sampling import deformed_patches
from objdet.ops.select import best_classes
from tests.ops import kernel_cases as cases

OPS = Ops()


def survivors(found, iou, limit=10_000, fast=False):
    slots = OPS.nms(found, torch.tensor(iou), limit, fast)[0]
    return slots[slots >= 0].tolist()


@pytest.mark.parametrize("k", [1, 17, 1000])
@pytest.mark.parametrize("threshold", [-cases.INF, 0.0, 1.75])
def test_selection_is_a_sort_of_all_entries(k, threshold):
    table, thresholds = cases.score_table(k, 60, 4), [threshold, cases.INF, threshold, 0.5]
    arguments = table, torch.tensor(thresholds), k
    overall, per_class = OPS.select(*arguments), OPS.select_per_class(*arguments)
    for image, scores in enumerate(table.tolist()):
        entries = [
            (score, row, column)
            for row, line in enumerate(scores)
            for column, score in enumerate(line)
            if score > thresholds[column]
        ]
        entries.sort(key=lambda entry: -entry[0])
        by_class = [e for column in range(4) for e in [e for e in entries if e[2] == column][:k]]
        for top, expected in [(overall, entries[:k]), (per_class, by_class)]:
            actual = zip(*(field[image].tolist() for field in top), strict=True)
            assert [entry for entry in actual if entry[0] > EMPTY] == expected


@pytest.mark.parametrize("seed", range(4))
def test_greedy_nms_agrees_with_torchvision(seed):
    classes = torch.randint(0, 2, (1, 900), generator=cases.generator(seed))
    found = cases.ranked(cases.random_boxes(seed, 1, 900).round(), classes)
    expected = torchvision.ops.batched_nms(found.boxes[0], found.scores[0], classes[0], 0.25)
    assert survivors(found, 0.25) == expected.tolist()
    assert survivors(found, 0.25, limit=300) == expected[:300].tolist()


def test_fast_nms_lets_removed_boxes_suppress():
    assert survivors(cases.chain(600), 0.5) == list(range(0, 600, 2))
    assert survivors(cases.chain(600), 0.5, fast=True) == [0]
    found = cases.ranked(cases.random_boxes(0, 1, 700))
    worst = torchvision.ops.box_iou(found.boxes[0], found.boxes[0]).triu(1).amax(0)
    assert survivors(found, 0.5, fast=True) == (worst <= 0.5).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("fast", [False, True])
def test_an_overlap_exactly_at_the_threshold_stays(fast):
    found = cases.ranked(torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 5]]]))
    assert survivors(found, 0.5, fast=fast) == [0, 1]
    assert survivors(found, 0.499, fast=fast) == [0]


@pytest.mark.parametrize(("cap", "width", "height"), [("above", 625, 0), ("both", 625, 0.16)])
def test_growth_is_capped(cap, width, height):
    top = TopK(torch.ones(1, 1), *torch.zeros(2, 1, 1, dtype=torch.int64))
    reference, deltas = torch.tensor([[[0.0, 0, 10, 10]]]), torch.tensor([[[0.0, 0, 20, -20]]])
    box = OPS.decode(top, deltas, reference, specs.BoxCoder(cap=cap, clip=False), None).boxes[0, 0]
    assert (box[2:] - box[:2]).tolist() == pytest.approx([width, height], abs=1e-3)


def test_anchors_agree_with_torchvision():
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.image_list import ImageList

    sizes, ratios = ((32, 40), (64, 80)), ((0.5, 1.0, 2.0),) * 2
    images, maps = torch.empty(1, 3, 96, 160), [torch.empty(1, 1, 12, 20), torch.empty(1, 1, 2, 3)]
    (expected,) = AnchorGenerator(sizes, ratios)(ImageList(images, [(96, 160)]), maps)
    spec = specs.Anchors(
        strides=(8, 64), sizes=sizes, outer_loop="ratio", spacing="floor", whole_corners=True
    )
    grid = AnchorGrid(spec)(
        images.permute(0, 2, 3, 1), [level.permute(0, 2, 3, 1) for level in maps]
    )
    centre, size, _ = anchors_at(grid, torch.arange(len(expected)))
    assert torch.equal(torch.cat([centre - size / 2, centre + size / 2], 1), expected)


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align_agrees_with_torchvision(sampling_ratio, aligned):
    maps, boxes = cases.pooling()
    pooler = specs.Pooler(size=3, sampling_ratio=sampling_ratio, aligned=aligned, finest_size=8)
    pooled = OPS.roi_align(maps, boxes, pooler, 4).unflatten(0, boxes.shape[:2])
    used = set()
    for image in range(2):
        for box, actual in zip(boxes[image], pooled[image], strict=True):
            level = int(((box[2:] - box[:2]).prod().sqrt() / 8 + 1e-6).log2().floor().clamp(0, 3))
            features = maps[level][image].permute(2, 0, 1)[None]
            expected = torchvision.ops.roi_align(
                features, [box[None]], 3, 1 / (4 << level), sampling_ratio, aligned
            )
            assert_close(actual.permute(2, 0, 1), expected[0])
            used.add(level)
    assert used == {0, 1, 2, 3}


@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize(("stride", "groups", "offset_groups"), [(1, 1, 1), (2, 4, 2)])
def test_deformable_convolution_agrees_with_torchvision(modulated, stride, groups, offset_groups):
    rng = cases.generator(0)
    x, weight = (
        torch.randn(2, 8, 9, 11, generator=rng),
        torch.randn(8, 8 // groups, 3, 3, generator=rng),
    )
    shape = (2, offset_groups * (27 if modulated else 18), -(-9 // stride), -(-11 // stride))
    offsets = 3 * torch.randn(shape, generator=rng)
    moves, gates = offsets[:, : 18 * offset_groups], offsets[:, 18 * offset_groups :].sigmoid()
    expected = torchvision.ops.deform_conv2d(
        x, moves, weight, stride=stride, padding=1, mask=gates if modulated else None
    )
    patches = deformed_patches(x, offsets, stride, offset_groups)
    assert_close(F.conv2d(patches, weight, stride=3, groups=groups), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "threshold", [-cases.INF, -7.03, -1.0986, -0.0, 0.0, 0.25, 4.01, cases.INF]
)
def test_bf16_scores_are_selected_as_their_floats_are(threshold):
    table = 3 * torch.randn(2, 300, 5, generator=torch.Generator().manual_seed(0)) - 4
    table[0, :50, 1] = threshold + torch.linspace(-0.05, 0.05, 50)
    table[1, :3, 0] = torch.tensor([0.0, -0.0, float("nan")])
    table, thresholds = table.bfloat16(), torch.full((5,), threshold)
    for select in (OPS.select, best_classes):
        narrow, wide = (select(scores, thresholds, 2000) for scores in (table, table.float()))
        for image in range(2):
            pairs = [
                list(
                    zip(
                        *(field[image][top.scores[image] > EMPTY].tolist() for field in top),
                        strict=True,
                    )
                )
                for top in (narrow, wide)
            ]
            assert pairs[0] == pairs[1]
            scores = table[image].float()
            passing = (scores if select is OPS.select else scores.amax(1)) > threshold
            assert len(pairs[0]) == passing.sum()
