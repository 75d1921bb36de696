import json

import numpy as np
import pytest

import objdet
from objdet import CheckpointError
from objdet.checkpoints.recipe import zoo_spec
from objdet.results import coco
from objdet.specs import Fit, Stretch
from testkit.reference.configs import changed
from testkit.seeded_models import PHOTOS
from tests.checkpoints.checkpoint_files import (
    CASES,
    MMDETECTION,
    NARROW_MMDETECTION,
    as_python,
    custom_version_2,
    mmdetection_settings,
    narrow_tensors,
    save,
    version_2,
)
from tests.checkpoints.support import (
    MASK_RCNN,
    MEAN,
    ON_CPU,
    PUBLISHED,
    RESIZE,
    assert_as_recorded,
    assert_is_zoo_model,
    assert_refused,
    from_python,
    full_tensors,
    setting,
    with_idle_offsets,
)

DCN = {
    "model.backbone.dcn": {"type": "DCN", "deform_groups": 1, "fallback_on_stride": False},
    "model.backbone.stage_with_dcn": (False, True, True, True),
}
RESNEXT = {
    "model.backbone.type": "ResNeXt",
    "model.backbone.depth": 101,
    "model.backbone.groups": 32,
    "model.backbone.base_width": 4,
}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mask_rcnn_resnet50_mmdet", {}),
        ("mask_rcnn_resnet50_dcn_mmdet", DCN),
        ("mask_rcnn_resnext101_mmdet", RESNEXT),
    ],
)
def test_mmdetection_mask_rcnn_with_the_published_settings(name, changes):
    assert from_python(mmdetection_settings(MASK_RCNN | changes)) == zoo_spec(name)


def dense_test(min_score, iou, most):
    nms = {"type": "nms", "iou_threshold": iou}
    return {
        "nms_pre": 1000,
        "min_bbox_size": 0,
        "score_thr": min_score,
        "nms": nms,
        "max_per_img": most,
    }


def test_mmdetection_retinanet_with_the_published_settings():
    generator = {"type": "AnchorGenerator", "octave_base_scale": 4, "scales_per_octave": 3}
    generator |= {"ratios": [0.5, 1, 2], "strides": [8, 16, 32, 64, 128]}
    config = mmdetection_settings(
        {
            **PUBLISHED,
            "model.type": "RetinaNet",
            "model.neck.start_level": 1,
            "model.neck.add_extra_convs": "on_input",
            "model.bbox_head": {"type": "RetinaHead", "anchor_generator": generator},
            "model.bbox_head.loss_cls": {"type": "FocalLoss", "use_sigmoid": True, "gamma": 2},
            "model.test_cfg": dense_test(0.05, 0.5, 100),
        }
    )
    del config["model"]["rpn_head"], config["model"]["roi_head"]
    assert_is_zoo_model(from_python(config), "retinanet_resnet50_mmdet")


@pytest.mark.parametrize("head", ["SSDHead", "PISASSDHead"])
def test_mmdetection_2_ssd_with_the_published_settings(head):
    generator = {"type": "SSDAnchorGenerator", "scale_major": False, "input_size": 300}
    generator |= {"basesize_ratio_range": (0.15, 0.9), "strides": [8, 16, 32, 64, 100, 300]}
    generator |= {"ratios": [[2], [2, 3], [2, 3], [2, 3], [2], [2]]}
    coder = {"type": "DeltaXYWHBBoxCoder", "target_stds": [0.1, 0.1, 0.2, 0.2]}
    model = {
        "type": "SingleStageDetector",
        "backbone": {"type": "SSDVGG", "depth": 16, "out_indices": (3, 4), "ceil_mode": True},
        "neck": {"type": "SSDNeck", "level_strides": (2, 2, 1, 1), "l2_norm_scale": 20},
        "bbox_head": {"type": head, "anchor_generator": generator, "bbox_coder": coder},
        "test_cfg": dense_test(0.02, 0.45, 200),
    }
    steps = [
        {"type": "Resize", "keep_ratio": False},
        {"type": "Normalize", "mean": MEAN, "std": [1, 1, 1], "to_rgb": True},
    ]
    spec = from_python(version_2({"model": model}, steps, (300, 300)))
    assert_is_zoo_model(spec, "ssd300_vgg16_mmdet")


def test_other_spellings_of_an_mmdetection_config_agree():
    expected = from_python(mmdetection_settings())
    assert from_python(custom_version_2()) == expected

    early = custom_version_2()
    del early["model"]["test_cfg"]
    early["test_cfg"] = {
        "rpn": {"nms_across_levels": False, "nms_pre": 1000, "nms_post": 1000, "max_num": 1000},
        "rcnn": {"score_thr": 0.05, "nms": {"type": "nms", "iou_thr": 0.5}, "max_per_img": 100},
    }
    early["test_cfg"]["rpn"] |= {"nms_thr": 0.7, "min_bbox_size": 0}
    layer = {"type": "RoIAlign", "out_size": 7, "sample_num": 0}
    assert (
        from_python(changed(early, {"model.roi_head.bbox_roi_extractor.roi_layer": layer}))
        == expected
    )

    wrapped = mmdetection_settings()
    inner = {"type": "RepeatDataset", "dataset": wrapped["test_dataloader"]["dataset"]}
    wrapped["test_dataloader"]["dataset"] = {"type": "ConcatDataset", "datasets": [inner]}
    assert from_python(wrapped) == expected

    text = (CASES / MMDETECTION / "config.txt").read_text()
    text = text.replace("depth=50,", "**size,").replace("ann_file='val.json'", "ann_file=a + 'b'")
    assert from_python("depth = 50\nsize = dict(depth=depth, _delete_=True)\n" + text) == expected


ANCHORS = "model.rpn_head.anchor_generator"
EXTRACTOR = "model.roi_head.bbox_roi_extractor"
BOX_HEAD = "model.roi_head.bbox_head"


@pytest.mark.parametrize(
    ("key", "value", "field", "expected"),
    [
        (f"{RESIZE}.keep_ratio", False, "preprocess.size", Stretch(width=800, height=512)),
        (
            f"{RESIZE}.scale",
            (400, 600),
            "preprocess.size",
            Fit(shorter=400, longer=600, rounding="nearest"),
        ),
        (f"{RESIZE}.backend", "pillow", "preprocess.filter", "pillow"),
        ("test_dataloader.dataset.pipeline.0.to_float32", True, "preprocess.filter", "float"),
        ("model.data_preprocessor.pad_size_divisor", 64, "preprocess.pad_to", 64),
        ("model.backbone.norm_cfg", {"type": "SyncBN", "eps": 1e-3}, "norm_eps", 1e-3),
        ("model.neck.add_extra_convs", "on_lateral", "network.neck.extra_from", "lateral"),
        ("model.neck.add_extra_convs", True, "network.neck.extra_from", "backbone"),
        ("model.neck.upsample_cfg.mode", "bilinear", "network.neck.upsample", "bilinear"),
        (f"{ANCHORS}.center_offset", 0.5, "network.rpn.anchors.offset", 0.5),
        (f"{ANCHORS}.scale_major", False, "network.rpn.anchors.outer_loop", "size"),
        (f"{ANCHORS}.base_sizes", [3] * 5, "network.rpn.anchors.sizes", ((12, 30),) * 5),
        ("model.test_cfg.rpn.min_bbox_size", 4, "network.rpn.coder.min_side", 4),
        ("model.test_cfg.rpn.max_per_img", 300, "network.rpn.count", 300),
        (f"{EXTRACTOR}.finest_scale", 28, "network.box_head.pooler.finest_size", 28),
        (f"{EXTRACTOR}.featmap_strides", [4, 8], "network.box_head.pooler.levels", 2),
        (f"{EXTRACTOR}.roi_layer.aligned", False, "network.box_head.pooler.aligned", False),
        (f"{BOX_HEAD}.type", "Shared4Conv1FCBBoxHead", "network.box_head.convs", (256,) * 4),
        (f"{BOX_HEAD}.reg_class_agnostic", True, "network.box_head.class_agnostic", True),
        (f"{BOX_HEAD}.bbox_coder.clip_border", False, "network.box_head.coder.clip", False),
        (
            f"{BOX_HEAD}.bbox_coder.target_means",
            [-1] * 4,
            "network.box_head.coder.shift",
            (-1,) * 4,
        ),
        ("model.test_cfg.rcnn.score_thr", 0.6, "thresholds.min_score", 0.6),
    ],
)
def test_mmdetection_settings_are_honoured(key, value, field, expected):
    assert setting(from_python(mmdetection_settings({key: value})), field) == expected


def test_blocks_that_fell_back_from_deformable_are_read_from_the_tensors():
    config = mmdetection_settings(DCN | {"model.backbone.dcn.fallback_on_stride": True})
    keys = {f"backbone.layer4.{block}.conv2.conv_offset.weight": None for block in (1, 2)}
    assert from_python(config, keys).network.backbone.deformable == ((), (), (), (1, 2))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.type", "GridRCNN"),
        ("model.backbone.type", "HRNet"),
        ("model.backbone.depth", 200),
        ("model.backbone.strides", (1, 2, 2, 1)),
        ("model.backbone.dilations", (1, 1, 1, 2)),
        ("model.backbone.deep_stem", True),
        ("model.backbone.avg_down", True),
        ("model.backbone.plugins", [{"cfg": {"type": "ContextBlock"}}]),
        ("model.backbone.conv_cfg", {"type": "ConvWS"}),
        ("model.backbone.norm_cfg.type", "IN"),
        ("model.backbone.novelty", 1),
        ("model.neck.type", "PAFPN"),
        ("model.neck.act_cfg", {"type": "ReLU"}),
        ("model.data_preprocessor.pad_value", 114),
        (f"{ANCHORS}.type", "LegacyAnchorGenerator"),
        ("model.rpn_head.bbox_coder.type", "LegacyDeltaXYWHBBoxCoder"),
        ("model.rpn_head.loss_cls.use_sigmoid", False),
        (f"{EXTRACTOR}.roi_layer.type", "RoIPool"),
        (f"{EXTRACTOR}.roi_layer.pool_mode", "max"),
        (f"{EXTRACTOR}.featmap_strides", [8, 16]),
        (f"{BOX_HEAD}.loss_cls.type", "SeesawLoss"),
        ("model.test_cfg.rcnn.nms.class_agnostic", True),
        ("model.test_cfg.rcnn.novelty", 1),
        (f"{RESIZE}.interpolation", "bicubic"),
        ("test_dataloader.dataset.pipeline.2.type", "CenterCrop"),
    ],
)
def test_mmdetection_settings_are_refused_by_name(key, value):
    assert_refused(mmdetection_settings({key: value}), key)


@pytest.mark.parametrize(("key", "value"), [("flip", True), ("img_scale", [(8, 8), (16, 16)])])
def test_test_time_augmentation_is_refused(key, value):
    with pytest.raises(CheckpointError, match=f"{key} = .*test-time augmentation"):
        from_python(changed(custom_version_2(), {f"data.test.pipeline.1.{key}": value}))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("open('MARK', 'w')", "is code"),
        ("x = __import__('os').mkdir('MARK')", "is code"),
        ("model['backbone']['style'] = 'pytorch'", "is code"),
        ("_base_ = ['base.py']", "_base_.*work_dir"),
        ("with read_base():\n from .base import *", "_base_"),
        ("model = dict(type='Faster' + 'RCNN')", "model.type = <Python on line"),
        ("model = dict(type='RetinaNet', bbox_head=dict(anchor_strides=[8]))", "1.x"),
        ("x = " + "[" * 500, "not an MMDetection config"),
    ],
    ids=range(8),
)
def test_an_mmdetection_config_is_never_run(tmp_path, line, cause):
    with pytest.raises(CheckpointError, match=cause):
        from_python(as_python(mmdetection_settings()) + line.replace("MARK", str(tmp_path / "a")))
    assert not any(tmp_path.iterdir())


FASTENERS = ("bolt", "nut", "washer", "wood screw")


def test_mmdetection_training_output(tmp_path):
    meta = {"cfg": (CASES / MMDETECTION / "config.txt").read_text()}
    path = save({"meta": meta, "state_dict": full_tensors(MMDETECTION)}, tmp_path / "epoch_2.pth")
    model = objdet.load(path, **ON_CPU)
    assert model.labels == FASTENERS
    assert_as_recorded(model, MMDETECTION, PHOTOS)


def test_mmdetection_2_with_dcnv2(tmp_path):
    tensors, config = full_tensors(MMDETECTION), custom_version_2()
    for block in range(3):
        with_idle_offsets(tensors, f"backbone.layer4.{block}", "conv2.conv_offset", groups=4)
    config["model"]["backbone"] |= {
        "dcn": {"type": "DCNv2", "deform_groups": 4},
        "stage_with_dcn": (False, False, False, True),
    }
    meta = {"config": as_python(config), "CLASSES": FASTENERS, "mmdet_version": "2.28.2"}
    meta["hook_msgs"] = {"best_score": np.float64(0.5)}
    model = objdet.load(save({"meta": meta, "state_dict": tensors}, tmp_path / "a.pth"), **ON_CPU)
    assert model.labels == FASTENERS
    assert_as_recorded(model, MMDETECTION)


def test_where_mmdetections_names_come_from(resolve_tensors, tmp_path):
    def names(meta, **options):
        meta = {"cfg": as_python(mmdetection_settings(NARROW_MMDETECTION))} | meta
        return resolve_tensors(narrow_tensors(MMDETECTION), extras={"meta": meta}, **options).labels

    categories = [{"id": 9 - index, "name": name} for index, name in enumerate("zyxw")]
    (tmp_path / "train.json").write_text(json.dumps({"categories": categories}))
    assert names({}) == FASTENERS
    assert names({"dataset_meta": {"CLASSES": list("abcd")}, "CLASSES": "efgh"}) == tuple("abcd")
    assert names({"CLASSES": ("a", "b", "c")}) == ("a", "b", "c", "class_3")
    assert names({"CLASSES": coco.LABELS})[0] != "person"
    assert names({"CLASSES": tuple("abcd")}, labels=tmp_path / "train.json") == tuple("wxyz")
    for wrong in ("abc", "abcde"):
        with pytest.raises(CheckpointError, match=f"{len(wrong)} names, but the model has 4"):
            names({}, labels=list(wrong))
