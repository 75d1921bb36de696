"""Exported graphs under ONNX Runtime, against objdet."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

import onnxruntime

import objdet
from objdet.export import export_onnx
from objdet.ops import Ops
from objdet.ops.resize import place, resized_size
from objdet.runtime.build import plain_engine
from objdet.runtime.engine import Input, as_tensor
from testkit.seeded_models import FAMILIES, PHOTOS, settings_of, tiny_detector, tiny_model
from testkit.yolo_models import tiny_yolo
from tests.folders import ROOT

# Whether it has masks, and its bins.
TINY_YOLOS = {"yolo11-seg": (True, 16), "yolo26-seg": (True, 1)}


@pytest.mark.parametrize("name", [*FAMILIES, *TINY_YOLOS])
def test_the_graph_agrees_with_objdet(name, tmp_path):
    model = tiny_yolo(*TINY_YOLOS[name]) if name in TINY_YOLOS else tiny_detector(name)
    path = tmp_path / "model.onnx"
    export_onnx(model, path, min_score=0.2, max_detections=15)
    assert str(Path(objdet.__file__).parent).encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == list(model.labels)

    engine = plain_engine(model.parts)
    # Dense, since a window leaves out the parts of a YOLO's masks that lie beyond its boxes.
    engine.ops = Ops(static=name in TINY_YOLOS)
    settings = settings_of(model, min_score=0.2, max_detections=15)
    pixels = objdet.read_image(PHOTOS["large.jpg"])
    for shape in [(400, 600), (500, 330), (100, 700)]:
        height, width = resized_size(engine.spec, *shape)
        image = pixels[300 : 300 + height, 1100 : 1100 + width].copy()
        if name in TINY_YOLOS:  # They find nothing in that crop.
            image = np.array(Image.open(PHOTOS["landscape.jpg"]).resize((width, height)))
        outputs = session.run(None, {"image": image})
        actual = dict(zip([output.name for output in session.get_outputs()], outputs, strict=True))
        placement = place(engine.spec, *shape)
        prepared = Input(as_tensor(image), placement)
        expected = engine.submit([prepared], settings)()._asdict()
        del expected["max_activation"]
        expected = {key: field[0].numpy() for key, field in expected.items() if field is not None}
        expected["boxes"] = (expected["boxes"] - placement.corner[::-1] * 2).clip(
            0, [width, height] * 2
        )
        keep = expected["scores"] > 0.2
        if model.parts.spec.drop_empty:
            keep &= (expected["boxes"][:, 2:] > expected["boxes"][:, :2]).all(1)
        assert keep.any()
        assert actual.keys() == expected.keys()
        for key, values in actual.items():
            np.testing.assert_allclose(values, expected[key][keep], atol=5e-3, err_msg=key)


def test_nothing_found_gives_empty_outputs_and_the_example_needs_no_torch(tmp_path):
    export_onnx(tiny_model(), tmp_path / "strict.onnx", min_score=1.0)
    session = onnxruntime.InferenceSession(tmp_path / "strict.onnx")
    outputs = session.run(None, {"image": np.zeros((128, 170, 3), np.uint8)})
    assert [output.shape for output in outputs] == [(0, 4), (0,), (0,), (0, 28, 28)]

    model = tiny_detector("retinanet_resnet50_detectron2")
    export_onnx(model, tmp_path / "model.onnx")
    example = ROOT / "examples" / "onnx_without_torch.py"
    program = f"""
import runpy, sys
sys.modules["torch"] = sys.modules["objdet"] = None
runpy.run_path({str(example)!r}, run_name="__main__")
"""
    command = [sys.executable, "-c", program, tmp_path / "model.onnx"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    expected = model.predict(example.with_name("coffee.jpg"))
    assert [line.split()[:2] for line in lines] == [[d.label, f"{d.score:.2f}"] for d in expected]


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(objdet.ObjdetError, match=r"must end in \.onnx"):
        export_onnx(tiny_model(), tmp_path / "model.pth")
