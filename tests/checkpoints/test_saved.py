import json
import os
import random

import pytest
import safetensors
import safetensors.torch
import torch

import objdet
from objdet.checkpoints.resolve import describe, resolve
from objdet.checkpoints.saved import save_model
from testkit.reference.agreement import Agreement
from testkit.seeded_models import PHOTOS, tiny_detector, tiny_model, tiny_parts
from tests.checkpoints.checkpoint_files import (
    DETECTRON2,
    NARROW_DETECTRON2,
    detectron2_config,
    narrow_tensors,
    save,
)
from tests.folders import SAMPLES

# Written once, by release 0.1. Later releases must open it as it is: never regenerate it.
VERSION_1 = SAMPLES / "format_version_1.safetensors"
PHOTO = PHOTOS["landscape.jpg"]
ON_CPU = {"device": "cpu", "precision": "fp32", "backend": "torch"}


def test_a_file_of_format_version_1_gives_its_recorded_detections():
    model = objdet.load(VERSION_1, **ON_CPU)
    expected = json.loads(VERSION_1.with_suffix(".json").read_text())
    agreement = Agreement()
    agreement.add(expected["detections"], model.predict(PHOTO).to_dict()["detections"], 0.3)
    assert model.labels == ("bolt", "nut", "washer")
    assert agreement.holds
    assert agreement.matched == agreement.due >= 10
    assert max(agreement.box_errors) < 0.05


@pytest.mark.parametrize(
    "name",
    [
        "mask_rcnn_resnet50_torchvision",
        "retinanet_resnet50_mmdet",
        "yolact_resnet50",
        "detr_resnet50",
    ],
)
def test_a_saved_model_gives_equal_results(tmp_path, name):
    model, path = tiny_detector(name), tmp_path / "new folder" / "mine.safetensors"
    model.save(path)
    again = objdet.load(str(path), **ON_CPU)
    path.write_bytes(b"overwritten")
    result = model.predict(PHOTO, min_score=0.1)
    assert len(result) > 0
    assert again.predict(PHOTO, min_score=0.1).to_dict() == result.to_dict()
    assert again.fingerprint == model.fingerprint


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", ["saved", "trained"])
def test_an_applications_default_device_and_dtype_change_nothing(tmp_path, kind, dtype):
    path = VERSION_1
    if kind == "trained":
        path = save(narrow_tensors(DETECTRON2), tmp_path / "model_final.pth")
        (tmp_path / "config.yaml").write_text(detectron2_config(NARROW_DETECTRON2))
    expected, facts = objdet.load(path, image_size=64, **ON_CPU), describe(path)
    torch.set_default_device("meta")
    torch.set_default_dtype(dtype)
    try:
        model = objdet.load(path, image_size=64, **ON_CPU)
        model.save(tmp_path / "again.safetensors")
        assert describe(path) == facts
        assert model.fingerprint == expected.fingerprint
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
    result = expected.predict(PHOTO, min_score=0.0).to_dict()
    assert result["detections"]
    for other in (model, objdet.load(tmp_path / "again.safetensors", **ON_CPU)):
        assert other.predict(PHOTO, min_score=0.0).to_dict() == result


def test_saving_keeps_full_precision(tmp_path):
    name, path = "mask_rcnn_resnet50_mmdet", tmp_path / "mine.safetensors"
    model = tiny_detector(name, precision="bf16")
    model.predict(PHOTO)
    model.save(path)
    torch.testing.assert_close(resolve(path).weights, tiny_parts(name).weights, rtol=0, atol=0)


def test_a_saved_model_takes_other_labels_and_sizes():
    parts = resolve(VERSION_1, labels=["a", "b", "c"], image_size=64)
    assert parts.labels == ("a", "b", "c")
    assert (parts.spec.preprocess.size.shorter, parts.spec.preprocess.size.longer) == (64, 96)
    assert ("labels", "bolt, nut, washer", "the file's metadata") in describe(VERSION_1)
    with pytest.raises(objdet.CheckpointError, match="2 names, but the model has 3"):
        resolve(VERSION_1, labels=["a", "b"])
    with pytest.raises(objdet.CheckpointError, match="without weights="):
        resolve("mask_rcnn_resnet50_mmdet", weights=VERSION_1)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "mine.safetensors"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(objdet.ObjdetError, match="No space left"):
        save_model(resolve(VERSION_1), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_saving_cannot_replace_a_training_checkpoint(tmp_path):
    with pytest.raises(objdet.ObjdetError, match=r"must end in \.safetensors"):
        tiny_model().save(tmp_path / "model_final.pth")


def rewritten(path, edit):
    with safetensors.safe_open(VERSION_1, "pt") as file:
        description = json.loads(file.metadata()["objdet"])
    tensors = safetensors.torch.load_file(VERSION_1)
    edit(description, tensors)
    path.write_bytes(safetensors.torch.save(tensors, {"objdet": json.dumps(description)}))
    return path


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text, _: text.update(format_version=3), "format version 3.*upgrade"),
        (lambda text, _: text.update(labels=["one"]), "1 names for 3 classes"),
        (lambda text, _: text["spec"].update(colour=1), "damaged: spec.colour"),
        (lambda text, _: text.clear(), "damaged"),
        (lambda _, tensors: tensors.pop("mask_logits.bias"), "mask_logits.bias"),
        (lambda _, tensors: tensors.update(spare=torch.ones(1)), "spare"),
    ],
)
def test_damage_is_named(tmp_path, edit, cause):
    with pytest.raises(objdet.CheckpointError, match=cause):
        resolve(rewritten(tmp_path / "mine.safetensors", edit))


def test_fuzzed_descriptions_load_or_are_refused(tmp_path):
    rng, refused = random.Random(0), 0

    def edit(group, _):
        key = rng.choice(list(group))
        if isinstance(group[key], dict) and rng.random() < 0.95:
            return edit(group[key], _)
        group[key] = rng.choice([None, 0, -1, 3, 2**62, 0.5, "x", [], [[]], [0], {}, [10**9] * 4])
        return None

    for _ in range(100):
        try:
            resolve(rewritten(tmp_path / "mine.safetensors", lambda text, _: edit(text["spec"], _)))
        except objdet.CheckpointError:
            refused += 1
    assert refused > 50
