"""What works for the other families works for an Ultralytics file."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import objdet
from objdet.checkpoints.resolve import describe
from testkit.parity import assert_same, detections
from testkit.reference.agreement import Agreement
from testkit.seeded_models import LABELS, PHOTOS, REFERENCE
from testkit.yolo_models import tiny_yolo, tiny_yolo_file

ON_CPU = {"device": "cpu", "precision": "fp32", "backend": "torch"}
FOLDER, PHOTO = REFERENCE / "photos", PHOTOS["landscape.jpg"]


@pytest.fixture(scope="module", params=[16, 1])
def file(request, tmp_path_factory):
    return tiny_yolo_file(tmp_path_factory.mktemp("run"), bins=request.param)


@pytest.fixture(scope="module")
def model(file):
    return objdet.load(file, **ON_CPU)


def test_only_photos_of_one_padded_size_share_a_batch(model):
    sizes = [(300, 200), (200, 300), (128, 90), (50, 50), (190, 310)]
    photos = [Image.open(PHOTO).resize(size) for size in sizes]
    batches = model.predict_batches(photos, batch_size=2)
    assert sorted([position for position, _ in batch] for batch in batches) == [[0, 2], [1, 4], [3]]
    assert_same(list(map(model.predict, photos)), model.predict_many(photos, batch_size=2))


def test_a_small_model_takes_full_batches_of_four_on_a_cpu(model):
    assert [len(batch) for batch in model.predict_batches([PHOTO] * 6)] == [4, 1, 1]


def test_a_folder_resumes(model, file, tmp_path):
    output = tmp_path / "rows.jsonl"
    objdet.score_folder(model, FOLDER, output, progress=False)
    written = output.read_bytes()
    rows = [json.loads(line) for line in written.splitlines()]
    assert_same(map(objdet.Result.from_dict, rows), list(model.predict_many(FOLDER)))

    output.write_bytes(written.splitlines(keepends=True)[0])
    objdet.score_folder(objdet.load(file, **ON_CPU), FOLDER, output, progress=False)
    assert output.read_bytes() == written


def test_validation_does_not_resume_a_plain_run(model, tmp_path):
    """Even at equal thresholds, it pads and selects in another way."""
    output = tmp_path / "rows.jsonl"
    objdet.score_folder(model, FOLDER, output, progress=False)
    written = output.read_bytes()
    with pytest.raises(objdet.ObjdetError, match="overwrite"):
        objdet.score_folder(model.for_evaluation(), FOLDER, output, min_score=0.25, progress=False)
    assert output.read_bytes() == written


def test_tiles_find_smaller_objects(model):
    whole, tiled = model.predict(PHOTO), model.predict(PHOTO, tile=256)

    def typical_width(result):
        return np.median(result.boxes[:, 2] - result.boxes[:, 0])

    assert typical_width(tiled) < typical_width(whole)
    assert all(mask.area and mask.to_numpy().shape == (400, 600) for mask in tiled.masks)


def test_evaluation_uses_the_validation_settings(model, tmp_path):
    """Labels that are the model's own best answers in validation score perfectly."""
    best = detections(model.for_evaluation().predict(PHOTO, max_detections=8))
    annotations = [
        {
            "id": number,
            "image_id": 1,
            "category_id": row["class_id"],
            "bbox": [*row["box"][:2], *np.subtract(row["box"][2:], row["box"][:2])],
            "segmentation": row["mask"],
        }
        for number, row in enumerate(best, 1)
    ]
    dataset = {
        "images": [{"id": 1, "file_name": PHOTO.name, "width": 600, "height": 400}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(LABELS)],
        "annotations": annotations,
    }
    (tmp_path / "labels.json").write_text(json.dumps(dataset))
    report = objdet.evaluate(model, FOLDER, tmp_path / "labels.json", progress=False)
    assert (report.box.ap, report.mask.ap) == pytest.approx((100, 100))


def test_saved_and_pickled_models_give_the_same_answers(model, tmp_path):
    model.save(tmp_path / "mine.safetensors")
    saved = objdet.load(tmp_path / "mine.safetensors", **ON_CPU)
    for other in (saved, pickle.loads(pickle.dumps(model))):
        assert other.fingerprint == model.fingerprint
        assert other.predict(PHOTO).to_dict() == model.predict(PHOTO).to_dict()
        assert other.for_evaluation().thresholds == model.for_evaluation().thresholds


def test_inspect_says_where_each_setting_came_from(file):
    rows = {what: (value, source) for what, value, source in describe(file)}
    assert rows["origin"][0] == "Ultralytics"
    assert "YOLO for segmentation" in rows["architecture"][0]
    assert rows["labels"] == ("bolt, nut, washer", "names in the file")
    assert "128 x 128" in rows["input size"][0] and "imgsz" in rows["input size"][1]


def test_labels_rename_classes_or_leave_them_out(model, file):
    renamed = objdet.load(file, labels=["a", "b", "c"], **ON_CPU).predict(PHOTO)
    assert set(renamed.labels) == {"a", "b", "c"}
    assert np.array_equal(renamed.boxes, model.predict(PHOTO).boxes)
    fewer = objdet.load(file, labels=["a", "N/A", "c"], **ON_CPU)
    assert fewer.labels == ("a", "c")
    expected = model.for_evaluation().predict(PHOTO, min_score=0.25, classes=["bolt", "washer"])
    actual = fewer.for_evaluation().predict(PHOTO, min_score=0.25)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)


def test_int8_finds_much_the_same(tmp_path):
    pytest.importorskip("nncf")
    model = objdet.load(
        tiny_yolo_file(tmp_path), precision="int8", calibration=FOLDER, device="cpu"
    )
    expected, actual = tiny_yolo().predict(PHOTO), model.predict(PHOTO, min_score=0.01)
    agreement = Agreement()
    agreement.add(detections(expected), detections(actual), 0.25)
    assert model.precision == "int8"
    assert agreement.matched > len(expected) / 2, str(agreement)
    assert np.median(agreement.score_errors) < 0.15, str(agreement)
    assert np.median(agreement.mask_ious) > 0.8, str(agreement)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_the_applications_default_device_and_dtype_change_nothing(model, file, dtype):
    torch.set_default_device("meta")
    torch.set_default_dtype(dtype)
    try:
        other = objdet.load(file, **ON_CPU)
        result = other.predict(PHOTO)
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
    assert other.fingerprint == model.fingerprint
    assert result.to_dict() == model.predict(PHOTO).to_dict()
