import numpy as np
import pytest
import torch

import objdet
from objdet import CheckpointError
from objdet.checkpoints.recipe import zoo_spec
from testkit.seeded_models import PHOTOS
from tests.checkpoints.checkpoint_files import (
    DETECTRON2,
    MMDETECTION,
    NARROW_DETECTRON2,
    NARROW_MMDETECTION,
    as_python,
    detectron2_config,
    mmdetection_settings,
    narrow_tensors,
    save,
)
from tests.checkpoints.support import (
    ON_CPU,
    PHOTO,
    hollow,
)


@pytest.mark.parametrize("case", [DETECTRON2, MMDETECTION])
def test_a_resnext_equals_a_resnet_with_block_diagonal_filters(tmp_path, case):
    dense, grouped = dict(narrow_tensors(case)), dict(narrow_tensors(case))
    for key in [key for key in dense if key.endswith("conv2.weight")]:
        half = len(dense[key]) // 2
        grouped[key] = dense[key][:, :half].clone()
        dense[key] = torch.zeros_like(dense[key])
        dense[key][:half, :half], dense[key][half:, half:] = grouped[key].split(half)

    def predict(tensors, groups):
        if case == DETECTRON2:
            shape = {"NUM_GROUPS": groups, "WIDTH_PER_GROUP": 4 // groups}
            changes = {f"MODEL.RESNETS.{key}": value for key, value in shape.items()}
            text = detectron2_config(NARROW_DETECTRON2 | changes)
        else:
            shape = {"type": "ResNeXt", "groups": groups, "base_width": 2}
            changes = {f"model.backbone.{key}": value for key, value in shape.items()}
            text = as_python(mmdetection_settings(NARROW_MMDETECTION | changes))
        (tmp_path / "config").write_text(text)
        path = save(tensors, tmp_path / "a.pth")
        model = objdet.load(path, config=tmp_path / "config", image_size=128, **ON_CPU)
        return model.predict(PHOTOS[PHOTO], min_score=0.0)

    expected, actual = predict(dense, 1), predict(grouped, 2)
    assert len(set(expected.scores)) > 10
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-4)


@pytest.mark.parametrize(
    ("case", "name", "options"),
    [
        ("yolact_resnet101_700", "yolact_im700_12_3400_interrupt.pth", {}),
        ("yolact_darknet53", "yolact_darknet53_9_100.pth", {}),
        ("yolact_plus_resnet101", "bolts_9_100.pth", {"image_size": 550}),
        ("yolact_plus_resnet50", "bolts.pth", {"config": "yolact_plus_resnet50_config"}),
        ("yolov2_darknet19", "yolov2_best.pth", {"image_size": 640}),
    ],
)
def test_files_without_configs_match_their_zoo_models(resolve_tensors, case, name, options):
    parts = resolve_tensors(hollow(case), name, **options)
    assert parts.spec == zoo_spec(case)
    assert parts.labels[:2] == ("class_0", "class_1")


@pytest.mark.parametrize(
    ("case", "options", "cause"),
    [
        (DETECTRON2, {}, "no config.yaml beside it; pass config="),
        (DETECTRON2, {"config": "absent.yaml"}, "cannot read absent.yaml"),
        (DETECTRON2, {"zoo": "mask_rcnn_resnet50_mmdet"}, "it is from Detectron2"),
        (MMDETECTION, {}, "no config inside; pass config="),
        (MMDETECTION, {"extras": {"meta": {"mmdet_version": "1.2.0+abc"}}}, "MMDetection 1.x"),
        (DETECTRON2, {"config": "defaults"}, "defaults describe no whole model"),
        (MMDETECTION, {"config": "defaults"}, "no defaults"),
        ("yolact_resnet50", {}, "pass image_size="),
        ("yolact_resnet50", {"image_size": 700}, 'pass config="yolact_im700"'),
        ("yolact_resnet50", {"config": "data/config.py"}, "config= takes the name"),
        ("yolact_plus_resnet50", {"name": "yolact_base_1_2.pth"}, "9 anchors a cell"),
        ("yolov2_darknet19", {}, "pass image_size="),
    ],
)
def test_what_a_file_lacks_is_asked_for(resolve_tensors, case, options, cause):
    with pytest.raises(CheckpointError, match=cause):
        resolve_tensors(hollow(case), **options)
