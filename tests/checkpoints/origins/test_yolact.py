import json

import pytest

import objdet
from objdet import CheckpointError
from objdet.checkpoints.recipe import zoo_spec
from objdet.specs import Stretch
from testkit.seeded_models import recording
from tests.checkpoints.checkpoint_files import (
    save,
)
from tests.checkpoints.support import (
    ON_CPU,
    PHOTO,
    assert_agrees,
    full_tensors,
    hollow,
)


@pytest.mark.parametrize(
    ("name", "side", "sizes", "square"),
    [
        ("yolact_im400_1_2.pth", 400, (17, 34, 69, 139, 279), True),
        ("yolact_resnet50_pascal_112_120000.pth", 550, (32, 64, 128, 256, 512), False),
    ],
)
def test_yolact_configs_outside_the_zoo(resolve_tensors, name, side, sizes, square):
    spec = resolve_tensors(hollow("yolact_resnet50"), name).spec
    assert spec.preprocess.size == Stretch(height=side, width=side)
    assert spec.network.anchors.sizes == tuple((size,) for size in sizes)
    assert spec.network.anchors.height_is_width == square


def test_yolact_fields_in_a_json_config(resolve_tensors, tmp_path):
    def spec(**fields):
        (tmp_path / "mine.json").write_text(json.dumps(fields))
        return resolve_tensors(hollow("yolact_resnet101"), config=tmp_path / "mine.json").spec

    im700 = zoo_spec("yolact_resnet101_700")
    scales = [[30], [61], [122], [244], [488]]
    for ratios in ([[[1, 0.5, 2]]] * 5, [1, 0.5, 2]):
        found = spec(max_size=700, pred_scales=scales, pred_aspect_ratios=ratios)
        assert found.preprocess == im700.preprocess
        assert found.network.anchors.cell(2) == im700.network.anchors.cell(2)
    found = spec(max_size=550, nms_top_k=50, nms_thresh=0.4, use_square_anchors=False)
    assert (found.network.top_k, found.evaluation.iou_threshold) == (50, 0.4)
    assert not found.network.anchors.height_is_width
    for name in ("preserve_aspect_ratio", "novelty"):
        with pytest.raises(CheckpointError, match=name):
            spec(max_size=550, **{name: True})


def test_unused_names_leave_yolacts_other_scores_alone(tmp_path):
    path = save(full_tensors("yolact_resnet50"), tmp_path / "bolts_9_100.pth")
    names = [f"part {number}" for number in range(70)] + ["N/A"] * 10
    model = objdet.load("yolact_resnet50", weights=path, labels=names, **ON_CPU)
    recorded = recording("yolact_resnet50")["photos"][PHOTO]["detections"]
    kept = [found for found in recorded if found["class_id"] < 70]
    assert len(kept) < len(recorded) < 100
    assert_agrees(model, kept)
