import hashlib
import os
import pickle

import pytest
import torch

from objdet import CheckpointError
from objdet.checkpoints import arguments, finding
from objdet.checkpoints.resolve import resolve
from objdet.results import coco
from objdet.zoo import download
from objdet.zoo.manifest import Checksum, find_model
from tests.checkpoints.checkpoint_files import (
    DETECTRON2,
    NARROW_DETECTRON2,
    detectron2_config,
    narrow_tensors,
)
from tests.checkpoints.support import (
    hollow,
)


def test_only_the_published_name_gets_cocos_names(resolve_tensors):
    tensors, name = hollow("yolact_resnet50"), "yolact_resnet50_54_800000.pth"
    assert resolve_tensors(tensors, name).labels == coco.LABELS
    assert resolve_tensors(tensors, name, zoo="yolact_resnet50").labels == coco.LABELS
    assert resolve_tensors(tensors, name, labels=["nut"]).labels == ("nut",)
    assert resolve_tensors(tensors, zoo="yolact_resnet50").labels[79] == "class_79"


def test_a_checksum_outranks_the_name(tmp_path, monkeypatch):
    entry = find_model("mask_rcnn_resnet50_detectron2")
    tensors = narrow_tensors(DETECTRON2) | {
        "roi_heads.box_predictor.cls_score.weight": torch.zeros(81, 64),
        "roi_heads.box_predictor.cls_score.bias": torch.zeros(81),
        "roi_heads.box_predictor.bbox_pred.weight": torch.zeros(320, 64),
        "roi_heads.box_predictor.bbox_pred.bias": torch.zeros(320),
    }
    data = pickle.dumps({"model": {key: value.numpy() for key, value in tensors.items()}})
    (renamed := tmp_path / "renamed.pkl").write_bytes(data)
    (impostor := tmp_path / entry.source.filename).write_bytes(data + b" ")
    config = tmp_path / "narrow.yaml"
    config.write_text(detectron2_config(NARROW_DETECTRON2 | {"MODEL.ROI_HEADS.NUM_CLASSES": 80}))
    entry = entry.replace(
        spec=resolve(renamed, config=config).spec,
        checksum=Checksum(algorithm="md5", digest=hashlib.md5(data).hexdigest()[:6]),
    )
    monkeypatch.setattr(finding, "list_models", lambda: [entry])
    monkeypatch.setattr(arguments, "find_model", lambda _: entry)
    assert resolve(renamed).labels == resolve(renamed, config=config).labels == coco.LABELS
    assert resolve(entry.name, weights=renamed).labels == coco.LABELS
    assert resolve(entry.name, weights=impostor).labels[0] == "class_0"
    with pytest.raises(CheckpointError, match="classes= to predict"):
        resolve(entry.name, weights=renamed, labels=["cat", "dog"])

    monkeypatch.setenv("OBJDET_CACHE", str(tmp_path))
    download.cache_path(entry).parent.mkdir(parents=True)
    os.link(renamed, download.cache_path(entry))
    assert resolve(entry.name).labels == coco.LABELS
    renamed.write_bytes(data[:5000])
    with pytest.raises(CheckpointError, match=r"cut short.*delete that file"):
        resolve(entry.name)


def test_weights_may_be_a_folder_with_the_published_files_name(tmp_path):
    (tmp_path / "model.safetensors").write_text("<html>")
    with pytest.raises(CheckpointError, match=r"model\.safetensors is an HTML"):
        resolve("detr_resnet50", weights=tmp_path)
