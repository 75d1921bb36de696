"""Each family, from random weights, learns one drawn image by heart."""

import json

import pytest

import objdet
from objdet.checkpoints.saved import save_model
from testkit.drawn_shapes import draw_split
from testkit.seeded_models import PHOTOS, tiny_parts


def overfit(start, folder, masks=True, **options):
    dataset = draw_split(folder / "shapes", 1, masks=masks)
    options |= {"validation": dataset, "augment": False, "device": "cpu", "backend": "torch"}
    return objdet.evaluate(objdet.train(start, dataset, folder / "run", **options), dataset)


@pytest.mark.parametrize(
    ("name", "epochs", "rate", "size"),
    [
        ("detr_resnet50", 200, 0.002, 96),
        ("mask_rcnn_resnet50_detectron2", 60, 0.002, 64),
        ("retinanet_resnet50_mmdet", 50, 0.002, 64),
        ("ssd300_vgg16_mmdet", 10, 0.001, None),
        ("yolact_plus_resnet50", 25, 0.002, None),
        ("yolact_resnet50", 35, 0.002, 64),
        ("yolov2_darknet19", 30, 0.0005, 64),
    ],
)
def test_a_family_overfits(name, epochs, rate, size, tmp_path):
    save_model(tiny_parts(name), start := tmp_path / "start.safetensors")
    report = overfit(start, tmp_path, epochs=epochs, learning_rate=rate, image_size=size)
    assert report.box.ap50 > 70
    assert report.mask is None or report.mask.ap50 > 70


def test_without_masks_yolact_learns_to_fill_its_boxes(tmp_path):
    save_model(tiny_parts("yolact_resnet50"), start := tmp_path / "start.safetensors")
    overfit(start, tmp_path, masks=False, epochs=35, learning_rate=0.002, image_size=64)
    model = objdet.load(tmp_path / "run" / "model.safetensors", device="cpu")
    found = model.predict(tmp_path / "shapes" / "0.png")[0]
    x1, y1, x2, y2 = found.box
    assert found.mask.area > 0.85 * (x2 - x1) * (y2 - y1)


@pytest.mark.parametrize("name", ["d_fine", "rf_detr_seg", "rt_detr_v2"])
def test_a_transformers_model_learns(name, tmp_path):
    """From random weights, these need too many steps for a high AP."""
    pytest.importorskip("transformers")
    from testkit.transformers_models import SMALL, save_seeded

    save_seeded(SMALL[name], tmp_path / "start", PHOTOS["landscape.jpg"])
    overfit(f"hf:{tmp_path / 'start'}", tmp_path, epochs=8, learning_rate=0.001)
    record = json.loads((tmp_path / "run" / "training.json").read_text())
    assert record["losses"][-1] < 0.7 * record["losses"][0]
