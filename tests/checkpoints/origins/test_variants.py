"""Cascades, Swin, shallow ResNets, norms and soft NMS, against plain networks."""

import json
from functools import cache

import pytest

import objdet
from objdet import CheckpointError
from objdet.checkpoints.resolve import describe
from testkit.plain import detectron2, mmdetection_fpn
from testkit.plain.tensors import Tensors
from testkit.reference.configs import ABSENT, case_config, changed
from testkit.seeded_models import PHOTOS
from tests.checkpoints.checkpoint_files import as_python, save
from tests.checkpoints.support import (
    ON_CPU,
    RESIZE,
    assert_finds,
    assert_is_zoo_model,
    assert_refused,
    from_python,
)

SWIN, CASCADE = "mask_rcnn_swin_tiny_mmdet", "cascade_mask_rcnn_resnet50_mmdet"
CASCADE_OF_DETECTRON2 = "cascade_mask_rcnn_resnet50_detectron2"
BACKBONE, NECK, HEADS = "model.backbone", "model.neck", "model.roi_head"
NMS = "model.test_cfg.rcnn.nms"
GN, BN = {"type": "GN", "num_groups": 2, "eps": 0.01}, {"type": "SyncBN", "eps": 1e-3}


@cache
def photo():
    return objdet.read_image(PHOTOS["landscape.jpg"])[::3, 30::3].copy()


def resnet(depth=18, norm=BN):
    return {BACKBONE: {"type": "ResNet", "depth": depth, "base_channels": 8, "norm_cfg": norm}}


def box_head(stds=(0.1, 0.1, 0.2, 0.2), **settings):
    head = {"type": "Shared2FCBBoxHead", "num_classes": 3, "reg_class_agnostic": False}
    coder = {"type": "DeltaXYWHBBoxCoder", "target_stds": stds}
    return head | {"fc_out_channels": 32, "conv_out_channels": 16, "bbox_coder": coder} | settings


def extractor(side, strides=(4, 8, 16, 32)):
    layer = {"type": "RoIAlign", "output_size": side}
    return {"type": "SingleRoIExtractor", "roi_layer": layer, "featmap_strides": strides}


MASK_HEAD = {"type": "FCNMaskHead", "num_classes": 3, "num_convs": 1, "conv_out_channels": 16}
SMALL = {
    f"{RESIZE}.scale": (200, 140),
    f"{BACKBONE}.embed_dims": 8,
    f"{BACKBONE}.depths": (2, 2, 3, 2),
    f"{BACKBONE}.num_heads": (1, 2, 2, 4),
    f"{NECK}.out_channels": 16,
    "model.rpn_head.feat_channels": 16,
    f"{HEADS}.bbox_head": box_head(),
    f"{HEADS}.mask_head": MASK_HEAD,
    "model.test_cfg.rpn.nms_pre": 40,
    "model.test_cfg.rpn.max_per_img": 40,
}
AS_CASCADE = resnet() | {"model.type": "CascadeRCNN", f"{HEADS}.type": "CascadeRoIHead"}
AS_RETINANET = {
    "model.type": "RetinaNet",
    "model.rpn_head": ABSENT,
    HEADS: ABSENT,
    f"{NECK}.start_level": 1,
    f"{NECK}.add_extra_convs": "on_input",
    "model.bbox_head": {"type": "RetinaHead", "num_classes": 3, "stacked_convs": 2},
    "model.bbox_head.feat_channels": 16,
    "model.bbox_head.anchor_generator": {"type": "AnchorGenerator", "scales": [4]}
    | {"ratios": [0.5, 1, 2], "strides": [8, 16, 32, 64, 128]},
    "model.test_cfg": {"nms_pre": 60, "min_bbox_size": 0, "score_thr": 0.05, "max_per_img": 100},
    "model.test_cfg.nms": {"type": "nms", "iou_threshold": 0.5},
}


def normed_heads(norm):
    return {
        f"{NECK}.norm_cfg": norm,
        f"{HEADS}.bbox_head": box_head(type="Shared4Conv1FCBBoxHead", norm_cfg=norm),
        f"{HEADS}.mask_head": MASK_HEAD | {"norm_cfg": norm},
    }


MMDETECTION = {
    "Swin": {},
    "Swin's other settings": {
        f"{BACKBONE}.window_size": 4,
        f"{BACKBONE}.mlp_ratio": 2.5,
        f"{BACKBONE}.qkv_bias": False,
        f"{BACKBONE}.qk_scale": 0.7,
        f"{BACKBONE}.patch_norm": False,
        f"{BACKBONE}.act_cfg": {"type": "ReLU"},
        f"{BACKBONE}.norm_cfg": {"type": "LN", "eps": 0.01},
        "model.data_preprocessor.pad_size_divisor": 1,
    },
    "Swin on patches of 6": {
        f"{BACKBONE}.patch_size": 6,
        f"{BACKBONE}.strides": (6, 2, 2, 2),
        "model.rpn_head.anchor_generator.strides": (6, 12, 24, 48, 96),
        f"{HEADS}.bbox_roi_extractor": extractor(7, (6, 12, 24, 48)),
        f"{HEADS}.mask_roi_extractor": extractor(14, (6, 12, 24, 48)),
    },
    "RetinaNet on Swin": AS_RETINANET,
    "RetinaNet on Swin's last stages": AS_RETINANET
    | {f"{BACKBONE}.out_indices": (1, 2, 3), f"{NECK}.start_level": 0},
    "ResNet-34 with BatchNorm": resnet(34, {"type": "BN"})
    | normed_heads(BN)
    | {f"{BACKBONE}.style": "caffe", f"{NECK}.no_norm_on_lateral": True},
    "GroupNorm throughout": resnet(50, GN) | normed_heads(GN | {"num_groups": 4}),
    "RetinaNet with GroupNorm": resnet(18, GN)
    | AS_RETINANET
    | {f"{NECK}.norm_cfg": GN, "model.bbox_head.norm_cfg": GN},
    "RetinaNet with BatchNorm and soft NMS": resnet()
    | AS_RETINANET
    | {f"{NECK}.norm_cfg": BN, "model.bbox_head.norm_cfg": BN | {"eps": 3e-3}}
    | {"model.test_cfg.nms": {"type": "soft_nms", "iou_threshold": 0.1}},
    "linear soft NMS": resnet() | {NMS: {"type": "soft_nms"}},
    "gaussian soft NMS": resnet() | {NMS: {"type": "soft_nms", "method": "gaussian", "sigma": 0.3}},
    "naive soft NMS": resnet() | {NMS: {"type": "soft_nms", "method": "naive", "min_score": 0.4}},
    "a Pad step": resnet()
    | {"test_dataloader.dataset.pipeline.2": {"type": "Pad", "size": (210, 170)}},
    "a cascade of one head": AS_CASCADE | {f"{HEADS}.num_stages": 2, f"{HEADS}.mask_head": None},
    "a cascade of unlike stages": AS_CASCADE
    | {
        f"{HEADS}.num_stages": 4,
        f"{HEADS}.bbox_roi_extractor": [extractor(side) for side in (7, 5, 7, 3)],
        f"{HEADS}.bbox_head": [
            box_head(),
            box_head((0.05, 0.05, 0.1, 0.1), reg_class_agnostic=True),
            box_head(type="Shared4Conv1FCBBoxHead", norm_cfg=GN),
            box_head((0.03, 0.03, 0.06, 0.06)),
        ],
        f"{HEADS}.mask_head": [MASK_HEAD | {"num_convs": n, "norm_cfg": BN} for n in (1, 2, 1, 1)],
        NMS: {"type": "soft_nms", "iou_threshold": 0.5},
    },
}


def from_mmdetection(folder, changes):
    """A file, and what its origin would find."""
    config, tensors = changed(case_config(SWIN, SMALL), changes), Tensors()
    expected = mmdetection_fpn.detections(tensors, config, photo())
    content = {"meta": {"cfg": as_python(config)}, "state_dict": dict(tensors)}
    return save(content, folder / "epoch_1.pth"), expected


@pytest.mark.parametrize("variant", MMDETECTION)
def test_an_mmdetection_fine_tune_agrees_with_the_plain_network(variant, tmp_path):
    path, expected = from_mmdetection(tmp_path, MMDETECTION[variant])
    assert_finds(objdet.load(path, **ON_CPU), [(photo(), expected)])


def test_a_class_that_is_left_out_still_steers_a_cascades_boxes(tmp_path):
    path, expected = from_mmdetection(tmp_path, MMDETECTION["a cascade of one head"])
    model = objdet.load(path, labels=["N/A", "nut", "bolt"], **ON_CPU)
    expected = [row | {"class_id": row["class_id"] - 1} for row in expected if row["class_id"]]
    assert_finds(model, [(photo(), expected)])


def test_evaluation_keeps_scores_that_soft_nms_took_below_the_threshold(tmp_path):
    path, expected = from_mmdetection(tmp_path, MMDETECTION["linear soft NMS"])
    scores = objdet.load(path, **ON_CPU).for_evaluation().predict(photo()).scores
    assert scores.min() < 0.05
    assert scores == pytest.approx([row["score"] for row in expected], abs=1e-3)
    assert "linear soft NMS down to 0.001; iou_threshold 0.3" in describe(path)[-1][1]


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        ({}, {f"{HEADS}.type": "PISARoIHead"}),
        ({}, {f"{HEADS}.type": "DynamicRoIHead"}),
        (AS_RETINANET, {"model.bbox_head.type": "PISARetinaHead"}),
        (
            AS_RETINANET,
            {"model.bbox_head.type": "FreeAnchorRetinaHead", "model.bbox_head.gamma": 1},
        ),
    ],
)
def test_a_head_that_differs_only_in_training_is_the_ordinary_one(base, changes):
    assert from_python(case_config(SWIN, base | changes)) == from_python(case_config(SWIN, base))


def test_the_zoo_has_the_published_settings(from_yaml):
    for name in (SWIN, CASCADE):
        assert_is_zoo_model(from_python(case_config(name)), name)
    faster = {BACKBONE: {"type": "ResNet", "depth": 50}, f"{HEADS}.mask_head": None}
    assert_is_zoo_model(from_python(case_config(SWIN, faster)), "faster_rcnn_resnet50_mmdet")
    config = json.dumps(case_config(CASCADE_OF_DETECTRON2))
    assert_is_zoo_model(from_yaml(config), CASCADE_OF_DETECTRON2)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        (SWIN, f"{BACKBONE}.use_abs_pos_embed", True),
        (SWIN, f"{BACKBONE}.strides", (4, 2, 2, 1)),
        (SWIN, f"{BACKBONE}.depths", (2, 2, 6)),
        (SWIN, f"{BACKBONE}.norm_cfg.type", "BN"),
        (SWIN, f"{BACKBONE}.out_indices", (0, 1, 2)),
        (SWIN, f"{NECK}.norm_cfg.affine", False),
        (SWIN, f"{NECK}.norm_cfg.type", "LN"),
        (SWIN, "model.test_cfg.rpn.nms.type", "soft_nms"),
        (SWIN, f"{NMS}.type", "nms_match"),
        (CASCADE, "model.type", "HybridTaskCascade"),
        (CASCADE, f"{HEADS}.type", "HybridTaskCascadeRoIHead"),
        (CASCADE, f"{HEADS}.bbox_head", [box_head()]),
        (CASCADE, f"{HEADS}.bbox_head.1.type", "SABLHead"),
        (CASCADE, f"{HEADS}.bbox_head.0.novelty", 1),
    ],
)
def test_other_settings_are_refused_by_name(case, key, value):
    assert_refused(case_config(case, {key: value}), key)


def test_groups_that_do_not_divide_the_channels_are_refused(tmp_path):
    path, _ = from_mmdetection(tmp_path, resnet() | {f"{NECK}.norm_cfg": GN})
    config = case_config(SWIN, SMALL | resnet() | {f"{NECK}.norm_cfg": GN | {"num_groups": 5}})
    with pytest.raises(CheckpointError, match="5 groups do not divide 16 channels"):
        objdet.load(path, config=config)


SMALL_DETECTRON2 = {
    "RESNETS.DEPTH": 18,
    "RESNETS.STEM_OUT_CHANNELS": 8,
    "RESNETS.RES2_OUT_CHANNELS": 8,
    "FPN.OUT_CHANNELS": 64,
    "RPN.PRE_NMS_TOPK_TEST": 40,
    "RPN.POST_NMS_TOPK_TEST": 40,
    "ROI_HEADS.NUM_CLASSES": 3,
    "ROI_BOX_HEAD.FC_DIM": 32,
    "ROI_BOX_HEAD.CONV_DIM": 32,
    "ROI_BOX_HEAD.NUM_CONV": 2,
    "ROI_MASK_HEAD.CONV_DIM": 32,
    "ROI_MASK_HEAD.NUM_CONV": 1,
}
STANDARD = {"ROI_HEADS.NAME": "StandardROIHeads", "ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False}
RETINANET = {
    "META_ARCHITECTURE": "RetinaNet",
    "BACKBONE.NAME": "build_retinanet_resnet_fpn_backbone",
    "FPN.IN_FEATURES": ["res3", "res4", "res5"],
    "RETINANET.NUM_CLASSES": 3,
    "RETINANET.NUM_CONVS": 2,
}


def norms(norm):
    return {f"{part}.NORM": norm for part in ("FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD", "RETINANET")}


DETECTRON2 = {
    "SyncBN": STANDARD | norms("SyncBN") | {"RESNETS.DEPTH": 34},
    "GN": STANDARD
    | norms("GN")
    | {"RESNETS.NORM": "GN", "RESNETS.STEM_OUT_CHANNELS": 32, "RESNETS.RES2_OUT_CHANNELS": 32},
    "a cascade of two, with LN": norms("LN")
    | {"ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS": [[8, 8, 4, 4], [25, 25, 9, 9]]},
    **{f"RetinaNet, {norm}": RETINANET | norms(norm) for norm in ("BN", "FrozenBN", "GN", "LN")},
}


@pytest.mark.parametrize("variant", DETECTRON2)
def test_a_detectron2_fine_tune_agrees_with_the_plain_network(variant, tmp_path):
    changes = {f"MODEL.{k}": v for k, v in (SMALL_DETECTRON2 | DETECTRON2[variant]).items()}
    config = case_config(CASCADE_OF_DETECTRON2, changes | {"INPUT.MIN_SIZE_TEST": 0})
    expected = detectron2.detections(tensors := Tensors(), config, photo())
    path = save({"model": dict(tensors)}, tmp_path / "model_final.pth")
    assert_finds(objdet.load(path, config=config, **ON_CPU), [(photo(), expected)])
    if variant == "RetinaNet, FrozenBN":  # Older releases kept BN's statistics that way too.
        config["MODEL"]["RETINANET"]["NORM"] = "BN"
        assert_finds(objdet.load(path, config=config, **ON_CPU), [(photo(), expected)])


def test_detectron2s_cascade_needs_class_agnostic_deltas(from_yaml):
    key = "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG"
    with pytest.raises(CheckpointError, match=f"{key} = False is not supported"):
        from_yaml(json.dumps(case_config(CASCADE_OF_DETECTRON2, {key: False})))
