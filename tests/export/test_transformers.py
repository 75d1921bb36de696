"""Graphs of transformers' detectors under ONNX Runtime, against `predict`."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytest.importorskip("transformers")

import onnxruntime

import objdet
from objdet.export import export_onnx
from testkit.seeded_models import PHOTOS
from testkit.transformers_models import SMALL, TINY, save_seeded

PHOTO = PHOTOS["landscape.jpg"]
EXACT = {"device": "cpu", "precision": "fp32", "backend": "torch"}


# RF-DETR's boxes are those of the one with masks.
@pytest.mark.parametrize("kind", ["d_fine", "rt_detr_v2", "rf_detr_seg"])
def test_the_graph_agrees_with_predict(kind, tmp_path):
    save_seeded(TINY[kind], tmp_path, PHOTO)
    model = objdet.load(f"hf:{tmp_path}", **EXACT)
    limits = {"min_score": 0.2, "max_detections": 15}
    export_onnx(model, tmp_path / "model.onnx", **limits)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["labels"] == ["bolt", "nut", "washer"]
    size = metadata["resize"]["size"]

    for photo in (PHOTO, PHOTOS["portrait.jpg"]):
        image = np.array(Image.open(photo).resize((size["width"], size["height"])))
        boxes, scores, classes, *masks = session.run(None, {"image": image})
        expected = model.predict(image, **limits)
        assert len(expected) > 3
        np.testing.assert_array_equal(classes, expected.class_ids)
        np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.05)
        assert len(masks) == model.has_masks
        if masks:
            assert metadata["masks"] == {"spans": "image", "threshold": 0}
            logits = F.interpolate(torch.tensor(masks[0])[None], image.shape[:2], mode="bilinear")
            pasted = np.stack([mask.to_numpy() for mask in expected.masks])
            assert 0.01 < pasted.mean() < 0.99
            assert ((logits[0] > 0).numpy() != pasted).mean() < 1e-3


@pytest.mark.parametrize("kind", ["yolos", "detr_padded"])
def test_a_model_whose_input_size_varies_is_refused(kind, tmp_path):
    save_seeded(SMALL[kind], tmp_path, PHOTO)
    with pytest.raises(objdet.ObjdetError, match="fixed height and width"):
        export_onnx(objdet.load(f"hf:{tmp_path}", **EXACT), tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()
