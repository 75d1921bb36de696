"""The splits, the new classes, the batches and the schedule."""

import time
from dataclasses import replace

import pytest
import torch

from objdet import ObjdetError
from objdet.datasets import read_dataset
from objdet.datasets.records import Annotation, make_sample
from objdet.training.batches import Batches
from objdet.training.classes import for_dataset
from objdet.training.schedule import Clock, Progress, affordable_size, size_range
from objdet.training.splits import read_splits
from objdet.zoo.manifest import find_model
from testkit.drawn_shapes import SHAPES, draw_split
from testkit.seeded_models import tiny_parts


def test_a_datasets_own_splits_are_used(shapes):
    assert [dataset.split for dataset in read_splits(shapes, None)] == ["train", "val"]


def test_a_fifth_is_set_aside_and_never_the_test_split(tmp_path):
    draw_split(tmp_path / "train", 20)
    draw_split(tmp_path / "test", 3)
    training, validation = ({one.path for one in s.samples} for s in read_splits(tmp_path, None))
    assert (len(training), len(validation)) == (16, 4)
    assert training | validation == set((tmp_path / "train").glob("*.png"))


def test_one_image_cannot_both_train_and_validate(tmp_path):
    with pytest.raises(ObjdetError, match="label more images"):
        read_splits(draw_split(tmp_path / "one", 1), None)


@pytest.mark.parametrize(
    ("name", "key", "groups", "background"),
    [
        ("detr_resnet50", "predictor.classifier.weight", 1, [3]),
        ("yolact_resnet50", "body.classifier.weight", 3, [3]),
        ("retinanet_resnet50_mmdet", "body.classifier.weight", 9, []),
    ],
)
def test_a_class_keeps_the_rows_of_its_name(name, key, groups, background, shapes):
    old = replace(tiny_parts(name), labels=("bolt", "nut", "Triangle"))
    new = for_dataset(old, read_dataset(shapes))
    before, after = (parts.weights[key].unflatten(0, (groups, -1)) for parts in (old, new))
    assert torch.equal(after[:, [0, *(2 for _ in background)]], before[:, [2, *background]])
    assert torch.allclose(after[:, 1], before[:, :3].mean(1))


def test_without_masks_to_learn_mask_rcnn_gives_none(tmp_path):
    dataset = read_dataset(draw_split(tmp_path / "boxes", 1, masks=False))
    parts = for_dataset(tiny_parts("mask_rcnn_resnet50_detectron2"), dataset)
    assert parts.spec.network.name == "Faster R-CNN"


@pytest.mark.parametrize("size", [(300, 200), (60, 90)])
def test_boxes_and_masks_move_with_their_pixels(size, tmp_path):
    samples = read_dataset(draw_split(tmp_path / "shapes", 4, size=size)).samples
    spec = tiny_parts("mask_rcnn_resnet50_mmdet").spec.preprocess
    batches = Batches(samples, spec, 2, 0, masks="labels", augment=True, mirror=True)
    torch.manual_seed(0)
    for step in range(10):
        batch = batches.make(step, spec, torch.device("cpu"))
        for image, target in zip(batch.images, batch.targets, strict=True):
            red, _, blue = (image * torch.tensor(spec.std) + torch.tensor(spec.mean)).unbind(2)
            drawn, masked = (red - blue).abs() > 85, target.masks.any(0)
            assert (drawn & masked).sum() / (drawn | masked).sum() > 0.8
            for box, class_id, mask in zip(target.boxes, target.classes, target.masks, strict=True):
                assert (red[mask].mean() > blue[mask].mean()) == (list(SHAPES)[class_id] != "disc")
                points = mask.nonzero().flip(1)
                assert (points.amin(0) > box[:2] - 3).all() and (points.amax(0) < box[2:] + 3).all()
                assert mask.sum() > 0.25 * (box[2:] - box[:2]).prod()


@pytest.mark.parametrize(
    ("photo", "side", "sizes"),
    [(3000, 900, (320, 800)), (3000, 100, (480, 800)), (500, 5, (500, 500)), (96, 30, (320, 320))],
)
def test_the_sizes_suit_the_photos_and_their_objects(photo, side, sizes, shapes):
    sample = make_sample(shapes, (photo, photo), [Annotation(0, (0, 0, side, side))])
    dataset = replace(read_dataset(shapes), samples=(sample,))
    assert size_range(find_model("detr_resnet50").spec, dataset) == sizes


def test_more_time_buys_a_larger_size_within_the_range():
    sizes = [affordable_size((320, 800), steps, 50) for steps in (10, 1200, 4800, 10**6)]
    assert sizes == [320, 320, 640, 800]
    assert affordable_size((320, 800), 4800, 1000) == 320


def test_the_schedule_ends_on_time_though_the_machine_slows(monkeypatch):
    now = 10.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    clock, progress = Clock(0.0, 0.0, minutes=2), Progress(None, 1, validation_seconds=5)
    while progress.done < 1:
        rate, seconds = progress.rate, 0.1 if now < 60 else 0.5
        now += seconds
        progress.step, progress.done = progress.step + 1, clock.done_after(seconds, progress)
    assert 109 < now <= 110
    assert 0 < rate < 0.02


def test_a_slow_start_leaves_half_of_the_time(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 500.0)
    assert Clock(0.0, 0.0, minutes=2).left == 60
    assert Clock(500.0, 100.0, minutes=2).left == 20
