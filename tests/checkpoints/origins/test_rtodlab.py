import json

from objdet.specs import Stretch
from tests.checkpoints.support import (
    hollow,
)


def test_rtodlab_gives_its_size_and_takes_anchors(resolve_tensors, tmp_path):
    extras = {"args": {"img_size": 416, "model": "yolov2"}}
    (config := tmp_path / "mine.json").write_text(json.dumps({"anchor_size": [[10, 20]] * 5}))
    spec = resolve_tensors(hollow("yolov2_darknet19"), extras=extras, config=config).spec
    assert spec.preprocess.size == Stretch(height=416, width=416)
    assert spec.network.anchors.cell(0) == [(10, 20)] * 5
