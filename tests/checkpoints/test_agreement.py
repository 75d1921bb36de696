import json

import pytest

from objdet import CheckpointError
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.recipe import zoo_spec
from objdet.specs import Stretch
from tests.checkpoints.checkpoint_files import (
    as_python,
    detectron2_config,
    mmdetection_settings,
)
from tests.checkpoints.support import (
    MASK_RCNN,
    STOCK_DETECTRON2,
    as_zoo_model,
    hollow,
)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("INPUT.FORMAT", "RGB", "channels is 'rgb', not 'bgr'"),
        ("INPUT.MIN_SIZE_TEST", 0, "size is None"),
        ("MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", [0.25, 1, 4], "anchors.ratios"),
        ("TEST.DETECTIONS_PER_IMAGE", 500, "max_detections is 500, not 100"),
    ],
)
def test_a_zoo_name_is_held_to_the_config_beside_the_file(tmp_path, key, value, cause):
    name, checkpoint = "mask_rcnn_resnet50_detectron2", Checkpoint(tmp_path / "a.pth", {})
    same = {
        "MODEL.ROI_HEADS.NUM_CLASSES": 2,
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.5, 1, 2]] * 5,
    }
    (tmp_path / "config.yaml").write_text(detectron2_config(STOCK_DETECTRON2 | same))
    assert as_zoo_model(name, checkpoint).spec == zoo_spec(name)
    (tmp_path / "config.yaml").write_text(detectron2_config(STOCK_DETECTRON2 | {key: value}))
    with pytest.raises(CheckpointError, match=f"config.yaml.*disagrees.*{cause}"):
        as_zoo_model(name, checkpoint)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", {"dilation": True}),
        ("preprocessor_config.json", {"size": {"shortest_edge": 480, "longest_edge": 1333}}),
        ("preprocessor_config.json", {"size": {"height": 800, "width": 800}}),
        ("preprocessor_config.json", {"size": 600}),
        ("preprocessor_config.json", {"image_mean": [0.5, 0.5, 0.5]}),
    ],
)
def test_a_zoo_name_is_held_to_the_configs_that_transformers_saved(tmp_path, name, change):
    checkpoint = Checkpoint(tmp_path / "model.safetensors", {})
    stock = {"model_type": "detr", "dilation": False, "image_mean": [0.485, 0.456, 0.406]}
    stock["size"] = {"shortest_edge": 800, "longest_edge": 1333}
    (tmp_path / name).write_text(json.dumps(stock))
    assert as_zoo_model("detr_resnet50", checkpoint).spec == zoo_spec("detr_resnet50")
    (tmp_path / name).write_text(json.dumps(stock | change))
    with pytest.raises(CheckpointError, match=f"{name}.*disagrees.*{next(iter(change))}.*hf:"):
        as_zoo_model("detr_resnet50", checkpoint)


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_zoo_name_is_held_to_mmdetections_config(tmp_path, is_inside):
    def read(changes):
        settings = mmdetection_settings(MASK_RCNN | changes) | {"work_dir": "runs"}
        text = as_python(settings).replace(f"= {settings['model']}", f"= dict({settings['model']})")
        (tmp_path / "train.py").write_text("import os\nmodel = build()\n")
        if not is_inside:
            (tmp_path / "mask-rcnn_bolts.py").write_text(text)
        extras = {"meta": {"cfg": text}} if is_inside else {}
        return as_zoo_model("mask_rcnn_resnet50_mmdet", Checkpoint(tmp_path / "a.pth", {}, extras))

    recipe = read({"model.roi_head.bbox_head.num_classes": 4})
    assert recipe.spec == zoo_spec("mask_rcnn_resnet50_mmdet")
    assert recipe.names[:2] == ("bolt", "nut")
    with pytest.raises(CheckpointError, match="stride_in_1x1 is True, not False"):
        read({"model.backbone.style": "caffe"})


@pytest.mark.parametrize(
    ("zoo", "options", "cause"),
    [
        ("yolact_resnet101", {"name": "yolact_im700_1_2.pth"}, "height is 700, not 550"),
        ("yolact_resnet101", {"name": "yolact_im700_1_2.pth", "image_size": 700}, "anchors.sizes"),
        ("yolov2_darknet19", {"extras": {"args": {"img_size": 416}}}, "height is 416, not 640"),
    ],
)
def test_a_zoo_name_is_held_to_what_the_file_records(resolve_tensors, zoo, options, cause):
    with pytest.raises(CheckpointError, match=f"disagrees with that model.*{cause}"):
        resolve_tensors(hollow(zoo), zoo=zoo, **options)


def test_image_size_settles_a_disagreement_about_size(resolve_tensors):
    name, extras = "yolov2_darknet19", {"args": {"img_size": 416}}
    spec = resolve_tensors(hollow(name), zoo=name, extras=extras, image_size=416).spec
    assert spec.preprocess.size == Stretch(height=416, width=416)
