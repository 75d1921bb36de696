"""The anchor-free YOLOs against a plain run of the same modules."""

import numpy as np
import pytest
import torch
from PIL import Image

import objdet
from testkit.parity import assert_faithful
from testkit.plain_yolo import plain_detections
from testkit.reference.yolo_file import save_pickled
from testkit.seeded_models import PHOTOS
from testkit.yolo_models import SIDE, tiny_yolo, tiny_yolo_entries

# Widths and heights. Between them they need every enlargement of the logits, and round both ways.
SIZES = [(301, 203), (97, 333), (13, 9), (256, 256), (500, 37), (128, 92), (1000, 509), (2, 3)]


def photo(size):
    return np.array(Image.open(PHOTOS["landscape.jpg"]).resize(size))


def load(entries, folder, **options):
    path = save_pickled(entries, folder / "best.pt")
    return objdet.load(path, device="cpu", precision="fp32", backend="torch", **options)


def assert_all_agree(expected, result, min_score=0.25):
    assert len(result) == len(expected) > 0
    agreement = assert_faithful([(expected, result)], min_score)
    assert agreement.matched == agreement.due
    assert max(agreement.box_errors) < 0.02
    assert min(agreement.mask_ious, default=1) > 0.98


def head_of(entries):
    return entries["model"].model[-1]


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize(("masks", "bins"), [(False, 16), (True, 16), (True, 1)])
def test_photos_of_odd_shapes(masks, bins, size):
    plain, pixels = tiny_yolo_entries(masks, bins)["model"].float(), photo(size)
    result = tiny_yolo(masks, bins).predict(pixels, min_score=0.03)
    assert_all_agree(plain_detections(plain, pixels, SIDE, 0.03), result, 0.03)


@pytest.mark.parametrize("bins", [1, 16])
def test_prototypes_in_a_window_are_those_of_the_whole_map(bins, tmp_path):
    entries, pixels = tiny_yolo_entries(bins=bins), photo((450, 300))
    model = load(entries, tmp_path, image_size=416)
    expected = plain_detections(entries["model"].float(), pixels, 416)
    for class_id in range(3):
        for count in (1, 2):
            best = [row for row in expected if row["class_id"] == class_id][:count]
            result = model.predict(pixels, classes=[class_id], max_detections=count)
            assert_all_agree(best, result)


@pytest.mark.parametrize("size", SIZES[:3], ids=str)
def test_validation_pads_more_and_lets_every_class_compete(size):
    model, pixels = tiny_yolo(masks=False).for_evaluation(), photo(size)
    plain = tiny_yolo_entries(masks=False)["model"].float()
    expected = plain_detections(plain, pixels, SIDE, 0.001, validation=True)
    assert_all_agree(expected[:300], model.predict(pixels), 0.001)


def test_a_cell_offers_only_its_best_class_except_in_validation():
    model, options = tiny_yolo(masks=False), {"min_score": 0.1, "iou_threshold": 1}

    def repeats(result):
        return len(result) - len(np.unique(result.boxes, axis=0))

    assert repeats(model.predict(photo((128, 128)), **options)) == 0
    assert repeats(model.for_evaluation().predict(photo((128, 128)), **options)) > 5


@pytest.mark.parametrize("masks", [False, True])
def test_nms_removes_boxes(masks, tmp_path):
    entries, pixels = tiny_yolo_entries(masks, bins=1), photo((301, 203))
    for branch in head_of(entries).cv2:
        branch[-1].bias.data += 6
    model = load(entries, tmp_path)
    result = model.predict(pixels)
    assert len(result) < len(model.predict(pixels, iou_threshold=1))
    assert_all_agree(plain_detections(entries["model"].float(), pixels, SIDE), result)


def test_the_best_300_are_kept():
    model, pixels = tiny_yolo(masks=False), photo((128, 128))
    every = model.predict(pixels, min_score=0, iou_threshold=1, max_detections=1000)
    assert len(every) == 16**2 + 8**2 + 4**2
    capped = model.predict(pixels, min_score=0, iou_threshold=1)
    assert capped.scores.tolist() == every.scores[:300].tolist()


def test_only_the_best_30000_enter_nms(tmp_path):
    """One class fires in all of more cells than that, with boxes that cover each other."""
    entries = tiny_yolo_entries(masks=False, bins=1)
    head = head_of(entries)
    with torch.no_grad():
        for level, (boxes, classes) in enumerate(zip(head.cv2, head.cv3, strict=True)):
            boxes[-1].weight.zero_(), boxes[-1].bias.fill_(10_000), classes[-1].weight.zero_()
            classes[-1].bias.copy_(torch.tensor([0, 1, 0] if level else [2, 0, 0]))
    pixels = photo((64, 64))
    assert load(entries, tmp_path).predict(pixels).class_ids[:2].tolist() == [0, 1]
    assert load(entries, tmp_path, image_size=1408).predict(pixels).class_ids.tolist() == [0]


@pytest.mark.parametrize("min_score", [0.25, 0.001])
def test_the_one_to_one_head_keeps_the_best_pairs_without_nms(min_score, tmp_path):
    entries, pixels = tiny_yolo_entries(masks=False, bins=1), photo((301, 203))
    head_of(entries).cv2 = head_of(entries).cv3 = None
    result = load(entries, tmp_path).predict(pixels, min_score=min_score)
    expected = plain_detections(entries["model"].float(), pixels, SIDE, min_score, "one2one_")
    assert_all_agree(expected[:300], result, min_score)


def test_detections_with_empty_masks_are_dropped(tmp_path):
    entries, pixels = tiny_yolo_entries(), photo((301, 203))
    with torch.no_grad():
        for tensor in head_of(entries).cv4[0][-1].parameters():
            tensor.zero_()
    result = load(entries, tmp_path).predict(pixels)
    assert len(result) < len(tiny_yolo().predict(pixels)) / 2
    assert_all_agree(plain_detections(entries["model"].float(), pixels, SIDE), result)


@pytest.mark.parametrize("masks", [False, True])
def test_a_photo_with_nothing_in_it(masks):
    result = tiny_yolo(masks).predict(photo((301, 203)), min_score=1)
    assert (len(result), result.masks is not None) == (0, masks)
