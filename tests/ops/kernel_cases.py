"""Seeded, awkward inputs for the operations."""

import torch

from objdet import specs
from objdet.ops.anchors import AnchorGrid
from objdet.ops.candidates import EMPTY, Candidates, TopK
from objdet.zoo.manifest import find_model

NAN, INF = float("nan"), float("inf")


def generator(seed):
    return torch.Generator().manual_seed(seed)


def score_table(seed, rows, classes):
    """Few distinct values, so that ties abound; both zeros; NaN and infinities; a strided view."""
    rng = generator(seed)
    table = torch.randint(-8, 9, (2, rows, classes + 1), generator=rng) / 4
    for value in (NAN, INF, -INF, -0.0):
        table[torch.rand(table.shape, generator=rng) < 0.01] = value
    return table[..., :classes]


def random_boxes(seed, *shape, extent=100, side=40):
    rng = generator(seed)
    corner = torch.rand(*shape, 2, generator=rng) * extent
    return torch.cat([corner, corner + torch.rand(*shape, 2, generator=rng) * side], -1)


def ranked(boxes, classes=None, counts=None):
    """Candidates in the order given, of which each image has `counts`."""
    batch, slots, _ = boxes.shape
    rows = torch.arange(slots).repeat(batch, 1)
    scores = 1 - rows / slots
    if counts is not None:
        scores[rows >= torch.tensor(counts)[:, None]] = EMPTY
    return Candidates(scores, rows, torch.zeros_like(rows) if classes is None else classes, boxes)


def chain(length):
    """Each box overlaps only its neighbours by more than a half."""
    left = torch.arange(length) * 3.0
    return ranked(torch.stack([left, 0 * left, left + 10, 0 * left + 10], -1)[None])


def crowd(seed, slots=300):
    """Whole-number corners, so that duplicates, empty boxes and exact thresholds occur."""
    boxes = random_boxes(seed, 3, slots, extent=8, side=8).round()
    boxes[0, 5] = NAN
    classes = torch.randint(0, 3, (3, slots), generator=generator(seed))
    return ranked(boxes, classes, [slots, slots // 3, 0])


CODINGS = [
    "yolact_plus_resnet50",
    "yolov2_darknet19",
    "ssd300_vgg16_mmdet",
    "retinanet_resnet50_detectron2",
    "retinanet_resnet50_mmdet",
    "retinanet_resnet50_torchvision",
    "proposals",
    "distances_1",
    "distances_16",
]


def decoding(name, device="cpu", slots=200):
    """The arguments of `decode`, with deltas past the cap and some that are not finite."""
    rng = generator(0)
    if name == "proposals":
        references, count = random_boxes(1, 2, 50).to(device), 50
        coder = specs.BoxCoder(scale=(0.1, 0.2, 0.3, 0.4), shift=(0.1, 0.0, -0.1, 0.2), min_side=5)
    else:
        bins = int(name.removeprefix("distances_")) if name.startswith("distances_") else 0
        network = find_model("retinanet_resnet50_mmdet" if bins else name).spec.network
        anchors, coder = (
            AnchorGrid(network.anchors).to(device),
            network.coder.replace(distance_bins=bins),
        )
        maps = [
            torch.empty(2, -(-150 // int(s)), -(-250 // int(s)), 1) for s in anchors.spec.strides
        ]
        references = anchors(torch.empty(2, 150, 250, 3), maps)
        last = references.levels[-1]
        count = last.first_anchor + last.rows * last.columns * last.per_cell
    rows = torch.randint(0, count, (2, slots), generator=rng)
    edges = [count - 1, *getattr(references, "first_anchors", [])]
    rows[1, : len(edges)] = torch.tensor(edges)
    deltas = torch.randn(2, slots, 4, generator=rng)
    deltas[0, :6] = torch.tensor([[0, 0, 25, -25], [NAN, 0, 0, 0], [0, 0, NAN, 0]] * 2)
    deltas[0, 6:8] = torch.tensor([[INF, 0, 0, 0], [0, 0, 0, INF]])
    if coder.distance_bins > 1:
        noise = 3 * torch.randn(2, slots, 4, coder.distance_bins, generator=rng)
        deltas = (deltas[..., None] + noise).flatten(2)
    top = TopK(torch.rand(2, slots, generator=rng), rows, rows % 3)
    sizes = torch.tensor([[250.0, 150.0], [120.0, 90.0]], device=device)
    return on(device, top), deltas.to(device), references, coder, sizes


def pooling(device="cpu", channels=6):
    """A neck, and boxes for every level: empty, tiny, thin, and partly or wholly outside."""
    maps = [torch.randn(2, 32 >> n, 40 >> n, channels, generator=generator(n)) for n in range(4)]
    special = [[0, 0, 0, 0], [3, 3, 3.5, 3.2], [0, 0, 160, 128], [-30, -9, 20, 20], [8, 8, 24, 24]]
    special += [[150, 100, 190, 150], [300, 300, 320, 320], [0, 60, 160, 62]]
    boxes = torch.cat([torch.tensor([special] * 2), random_boxes(3, 2, 4, side=70)], 1)
    return [level.to(device) for level in maps], boxes.to(device)


def on(device, fields):
    return type(fields)(*(field.to(device) for field in fields))
