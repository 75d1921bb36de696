"""Configs become specs. The zoo's specs are the oracle: recordings of the originals check those."""

import json
import pickle
import random
import re
from pathlib import Path

import pytest
import torch
import yaml

from objdet import CheckpointError, ObjdetError
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origins import detectron2, mmdetection
from objdet.checkpoints.origins.agreement import require_agreement
from objdet.checkpoints.origins.dispatch import zoo_recipe
from objdet.checkpoints.origins.recipe import Hints, Recipe, Sources, zoo_spec
from objdet.checkpoints.resolve import resolve
from objdet.specs import Fit, Stretch
from objdet.zoo.manifest import find_model
from tests.checkpoints.checkpoint_files import (
    CASES,
    DETECTRON2,
    MMDETECTION,
    NARROW_DETECTRON2,
    NARROW_MMDETECTION,
    as_python,
    changed,
    custom_version_2,
    detectron2_config,
    mmdetection_settings,
    narrow_tensors,
    save,
    version_2,
)


def rounded(spec):
    return json.loads(spec.model_dump_json(), parse_float=lambda text: round(float(text), 3))


def assert_is_zoo_model(spec, name):
    assert rounded(spec) == rounded(zoo_spec(name))
    require_agreement(zoo_spec(name), Recipe(spec, Sources.all("the config")), None)


def setting(spec, path):
    for name in path.split("."):
        spec = getattr(spec, name)
    return spec


@pytest.fixture
def from_yaml(tmp_path):
    def read(text):
        (tmp_path / "config.yaml").write_text(text, encoding="utf-8", newline="")
        return detectron2.read(Checkpoint(tmp_path / "model_final.pth", {}), Hints()).spec

    return read


def from_python(config, tensors=None):
    text = config if isinstance(config, str) else as_python(config)
    checkpoint = Checkpoint(Path("epoch_1.pth"), tensors or {}, {"meta": {"cfg": text}})
    return mmdetection.read(checkpoint, Hints()).spec


STOCK_DETECTRON2 = {
    "INPUT.MIN_SIZE_TEST": 800,
    "INPUT.MAX_SIZE_TEST": 1333,
    "MODEL.MASK_ON": True,
    "MODEL.ROI_HEADS.NUM_CLASSES": 80,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [0.5, 1, 2],
}


def test_a_detectron2_dump_with_the_published_settings(from_yaml):
    text = detectron2_config(STOCK_DETECTRON2 | {"MODEL.RESNETS.DEPTH": 101})
    assert from_yaml(text) == zoo_spec("mask_rcnn_resnet101_detectron2")


class CfgNode(dict):
    """Pickles as Detectron2's does: a dict with attributes, and with tuples among its values."""

    def __init__(self, settings=()):
        kinds = {dict: CfgNode, list: tuple}
        for key, value in dict(settings).items():
            self[key] = kinds[type(value)](value) if type(value) in kinds else value
        self.__dict__.update(__immutable__=False, __deprecated_keys__=set())


def from_folder(folder, config=None, tensors=None):
    checkpoint = Checkpoint(folder / "model_final.pth", tensors or {})
    return detectron2.read(checkpoint, Hints(config)).spec


@pytest.mark.parametrize(
    ("name", "dump"),
    [
        ("config.yml", lambda cfg: detectron2_config().encode()),
        ("model_final.YAML", lambda cfg: detectron2_config().encode()),
        ("cfg.yaml", lambda cfg: yaml.dump(cfg).encode()),
        ("IS_cfg.pickle", pickle.dumps),
        *(("config.pkl", lambda cfg, n=n: pickle.dumps(cfg, n)) for n in (0, 1, 2, 5)),
    ],
)
def test_a_detectron2_config_is_found_however_it_was_kept(tmp_path, name, dump):
    settings = json.loads(detectron2_config())
    (tmp_path / name).write_bytes(dump(CfgNode(settings)))
    (tmp_path / "config.yaml").write_text("DATA_BASE_URL: here\nMODEL: model_final.pth")
    expected = from_folder(tmp_path, settings)
    assert expected.classes == 5
    assert from_folder(tmp_path) == from_folder(tmp_path, tmp_path / name) == expected


def test_a_detectron2_config_saved_with_the_weights(tmp_path):
    cfg = CfgNode(json.loads(detectron2_config(NARROW_DETECTRON2)))
    path = save({"model": narrow_tensors(DETECTRON2), "cfg": cfg}, tmp_path / "a.pth")
    assert resolve(path).spec == resolve(path, config=cfg).spec
    with pytest.raises(CheckpointError, match=r"the file's 'cfg'.*disagrees"):
        resolve("faster_rcnn_resnet50_detectron2", weights=path)


def test_a_pickled_config_is_never_run(tmp_path):
    class Mark:
        def __reduce__(self):
            return (tmp_path / "mark").touch, ()

    (tmp_path / "cfg.pkl").write_bytes(pickle.dumps({"MODEL": {"ROI_HEADS": Mark()}}))
    with pytest.raises(CheckpointError, match="would run code"):
        from_folder(tmp_path)
    assert not (tmp_path / "mark").exists()


def test_rival_configs_must_agree(tmp_path):
    (tmp_path / "config.yaml").write_text(detectron2_config())
    (tmp_path / "old_cfg.yaml").write_text(detectron2_config({"INPUT.FORMAT": "RGB"}))
    (tmp_path / "config.yml").write_text(detectron2_config({"SOLVER.BASE_LR": 1}))
    assert from_folder(tmp_path).preprocess.channels == "bgr"
    (tmp_path / "old_cfg.yaml").replace(tmp_path / "config.yml")
    with pytest.raises(CheckpointError, match=r"disagree \(config.yaml, config.yml\)"):
        from_folder(tmp_path)


def test_every_unknown_key_is_listed_at_once(from_yaml):
    with pytest.raises(CheckpointError, match=r"MODEL.A = 1, .*MODEL.RPN.B = 2.* not supported"):
        from_yaml(detectron2_config({"MODEL.A": 1, "MODEL.RPN.B": 2}))
    keys = [f"{RESIZE}.a", "model.neck.b", "model.backbone.c", "model.test_cfg.rcnn.d"]
    with pytest.raises(CheckpointError) as caught:
        from_python(mmdetection_settings(dict.fromkeys(keys, 1)))
    assert sorted(re.findall(r"\.(\w) = 1", str(caught.value))) == list("abcd")


def as_zoo_model(name, checkpoint):
    return zoo_recipe(find_model(name), checkpoint, Hints())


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


def stored_anchors(sizes):
    roots = torch.tensor([0.5, 1, 2]).sqrt()
    corners = torch.stack([-1 / roots, -roots, 1 / roots, roots], 1) / 2
    key = "proposal_generator.anchor_generator.cell_anchors"
    return {f"{key}.{level}": size * corners for level, size in enumerate(sizes)}


def test_detectron2s_stored_buffers_must_agree_with_the_settings(tmp_path):
    name, path = "mask_rcnn_resnet50_detectron2", tmp_path / "a.pth"
    stock = stored_anchors([32, 64, 128, 256, 512]) | {"pixel_std": torch.ones(3, 1, 1)}
    for tensors in (stock, {key: tensor.bfloat16() for key, tensor in stock.items()}):
        assert as_zoo_model(name, Checkpoint(path, tensors)).spec == zoo_spec(name)
    with pytest.raises(CheckpointError, match=r"PIXEL_STD: \[57.0, 57.0, 57.0\]"):
        as_zoo_model(name, Checkpoint(path, {"pixel_std": torch.full([3, 1, 1], 57.0)}))
    small = stored_anchors([8, 16, 32, 64, 128])
    with pytest.raises(CheckpointError, match=r"cell_anchors\.0 disagrees"):
        as_zoo_model(name, Checkpoint(path, small))
    with pytest.raises(CheckpointError, match=r"cell_anchors\.0 disagrees") as caught:
        from_folder(tmp_path, json.loads(detectron2_config(STOCK_DETECTRON2)), small)
    advice = re.findall(r"(SIZES|ASPECT_RATIOS): (\[\[.*?\]\])", str(caught.value))
    changes = {f"MODEL.ANCHOR_GENERATOR.{key}": json.loads(value) for key, value in advice}
    spec = from_folder(tmp_path, json.loads(detectron2_config(changes)), small)
    assert spec.network.rpn.anchors.sizes == ((8,), (16,), (32,), (64,), (128,))


def test_a_hand_written_detectron2_config_inherits(from_yaml, tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/retinanet.yaml").write_text("""
MODEL:
  META_ARCHITECTURE: RetinaNet
  BACKBONE: {NAME: build_retinanet_resnet_fpn_backbone}
  RESNETS: {DEPTH: 50, OUT_FEATURES: [res3, res4, res5]}
  FPN: {IN_FEATURES: [res3, res4, res5]}
  PIXEL_STD: (1.0, 1.0, 1.0)
  PIXEL_MEAN: !!python/tuple [103.53, 116.28, 123.675]
  ANCHOR_GENERATOR:
    SIZES: !!python/object/apply:eval
      - "[[x, x * 2**(1.0/3), x * 2**(2.0/3) ] for x in [32, 64, 128, 256, 512 ]]"
""")
    spec = from_yaml("_BASE_: bases/retinanet.yaml\nMODEL: {RESNETS: {DEPTH: 101}}")
    assert_is_zoo_model(spec, "retinanet_resnet101_detectron2")


def test_configs_saved_on_windows(from_yaml, tmp_path):
    text = (CASES / DETECTRON2 / "config.yaml").read_text()
    assert from_yaml("\ufeff# été\r\n" + text.replace("\n", "\r\n")) == from_yaml(text)
    text, path = (CASES / MMDETECTION / "config.txt").read_text(), tmp_path / "config.py"
    path.write_text("# été\n" + text, encoding="utf-8-sig", newline="\r\n")
    assert mmdetection.read(Checkpoint(path, {}), Hints(path)).spec == from_python(text)


@pytest.mark.parametrize(
    ("key", "value", "field", "expected"),
    [
        ("INPUT.MIN_SIZE_TEST", 0, "preprocess.size", None),
        ("INPUT.MAX_SIZE_TEST", 2**62, "preprocess.size.longer", 2**62),
        ("MODEL.PIXEL_STD", [57, 58, 59], "preprocess.std", (57, 58, 59)),
        ("MODEL.RESNETS.STRIDE_IN_1X1", False, "network.backbone.stride_in_1x1", False),
        ("MODEL.RESNETS.DEPTH", 152, "network.backbone.blocks", (3, 8, 36, 3)),
        ("MODEL.FPN.FUSE_TYPE", "avg", "network.neck.fuse", "mean"),
        ("MODEL.ANCHOR_GENERATOR.OFFSET", 0.5, "network.rpn.anchors.offset", 0.5),
        ("MODEL.PROPOSAL_GENERATOR.MIN_SIZE", 8, "network.rpn.coder.min_side", 8),
        ("MODEL.RPN.CONV_DIMS", [-1, 64], "network.rpn.convs", (256, 64)),
        ("MODEL.RPN.NMS_THRESH", 0.6, "network.rpn.iou_threshold", 0.6),
        ("MODEL.RPN.PRE_NMS_TOPK_TEST", 70, "network.rpn.top_k", 70),
        ("MODEL.RPN.POST_NMS_TOPK_TEST", 70, "network.rpn.count", 70),
        ("MODEL.RPN.BBOX_REG_WEIGHTS", [2] * 4, "network.rpn.coder.scale", (0.5,) * 4),
        ("MODEL.ROI_HEADS.IN_FEATURES", ["p2", "p3"], "network.box_head.pooler.levels", 2),
        ("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIAlign", "network.box_head.pooler.aligned", False),
        (
            "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO",
            2,
            "network.box_head.pooler.sampling_ratio",
            2,
        ),
        ("MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE", True, "network.box_head.activation", "sigmoid"),
        ("MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", True, "network.box_head.class_agnostic", True),
        ("MODEL.ROI_HEADS.NMS_THRESH_TEST", 0.4, "thresholds.iou_threshold", 0.4),
        ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7, "thresholds.min_score", 0.7),
        ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.1, "thresholds.min_score", 0.3),
        ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.1, "thresholds.eval_min_score", 0.1),
        ("TEST.DETECTIONS_PER_IMAGE", 500, "thresholds.max_detections", 500),
    ],
)
def test_detectron2_settings_are_honoured(from_yaml, key, value, field, expected):
    assert setting(from_yaml(detectron2_config({key: value})), field) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("INPUT.FORMAT", "YUV-BT.601"),
        ("MODEL.META_ARCHITECTURE", "PanopticFPN"),
        ("MODEL.KEYPOINT_ON", True),
        ("MODEL.LOAD_PROPOSALS", True),
        ("MODEL.PIXEL_MEAN", [1, 2, 3, 4]),
        ("MODEL.BACKBONE.NAME", "build_resnet_backbone"),
        ("MODEL.RESNETS.DEPTH", 34),
        ("MODEL.RESNETS.NORM", "GN"),
        ("MODEL.RESNETS.RES5_DILATION", 2),
        ("MODEL.RESNETS.DEEP_STEM", True),
        ("MODEL.FPN.NORM", "SyncBN"),
        ("MODEL.FPN.IN_FEATURES", ["res2", "res5"]),
        ("MODEL.ANCHOR_GENERATOR.NAME", "RotatedAnchorGenerator"),
        ("MODEL.ANCHOR_GENERATOR.SIZES", [[32], [64]]),
        ("MODEL.PROPOSAL_GENERATOR.NAME", "RRPN"),
        ("MODEL.RPN.IN_FEATURES", ["p3", "p4"]),
        ("MODEL.ROI_HEADS.NAME", "CascadeROIHeads"),
        ("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIPool"),
        ("MODEL.ROI_BOX_HEAD.NORM", "GN"),
        ("MODEL.ROI_BOX_HEAD.NUM_FC", 0),
        ("MODEL.POINT_HEAD", {"NAME": "StandardPointHead"}),
        ("TEST.AUG.ENABLED", True),
    ],
)
def test_detectron2_settings_are_refused_by_name(from_yaml, key, value):
    with pytest.raises(CheckpointError, match=f"{key} = .* is not supported"):
        from_yaml(detectron2_config({key: value}))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("MODEL: !!python/object/apply:os.mkdir [MARK]", "line 1 .* is Python"),
        ("MODEL: !!python/object/apply:eval [\"open('MARK', 'w')\"]", "is Python"),
        ("model: {_target_: detectron2.modeling.GeneralizedRCNN}", "LazyConfig"),
        ("_BASE_: absent.yaml", "_BASE_.*absent.yaml"),
        ("_BASE_: config.yaml", "circle"),
        ("MODEL: &a {A: *a}", "refers to itself"),
        ("MODEL: [", "not valid YAML"),
        ("", "not a Detectron2 config"),
        ("#" * 1_000_001, "too large"),
    ],
    ids=range(9),
)
def test_bad_detectron2_configs(from_yaml, tmp_path, text, cause):
    with pytest.raises(CheckpointError, match=cause):
        from_yaml(text.replace("MARK", str(tmp_path / "mark")))
    assert not (tmp_path / "mark").exists()


MEAN = [123.675, 116.28, 103.53]
PUBLISHED = {
    "model.backbone.style": "pytorch",
    "model.data_preprocessor.mean": MEAN,
    "model.data_preprocessor.std": [58.395, 57.12, 57.375],
    "model.data_preprocessor.bgr_to_rgb": True,
    "test_dataloader.dataset.pipeline.1.scale": (1333, 800),
}
MASK_RCNN = {
    **PUBLISHED,
    "model.type": "mmdet.MaskRCNN",
    "model.rpn_head.anchor_generator.scales": [8],
    "model.rpn_head.anchor_generator.ratios": [0.5, 1, 2],
    "model.roi_head.bbox_head.num_classes": 80,
    "model.roi_head.mask_head": {"type": "FCNMaskHead", "num_classes": 80, "loss_mask": {}},
    "model.roi_head.mask_roi_extractor": {
        "type": "SingleRoIExtractor",
        "featmap_strides": [4, 8, 16, 32],
        "roi_layer": {"type": "RoIAlign", "output_size": 14},
    },
    "model.test_cfg.rcnn.mask_thr_binary": 0.5,
}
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


def dense_test(floor, iou, most):
    nms = {"type": "nms", "iou_threshold": iou}
    return {
        "nms_pre": 1000,
        "min_bbox_size": 0,
        "score_thr": floor,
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


def test_mmdetection_2_ssd_with_the_published_settings():
    generator = {"type": "SSDAnchorGenerator", "scale_major": False, "input_size": 300}
    generator |= {"basesize_ratio_range": (0.15, 0.9), "strides": [8, 16, 32, 64, 100, 300]}
    generator |= {"ratios": [[2], [2, 3], [2, 3], [2, 3], [2], [2]]}
    coder = {"type": "DeltaXYWHBBoxCoder", "target_stds": [0.1, 0.1, 0.2, 0.2]}
    model = {
        "type": "SingleStageDetector",
        "backbone": {"type": "SSDVGG", "depth": 16, "out_indices": (3, 4), "ceil_mode": True},
        "neck": {"type": "SSDNeck", "level_strides": (2, 2, 1, 1), "l2_norm_scale": 20},
        "bbox_head": {"type": "SSDHead", "anchor_generator": generator, "bbox_coder": coder},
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
RESIZE = "test_dataloader.dataset.pipeline.1"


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
        ("model.type", "CascadeRCNN"),
        ("model.backbone.type", "SwinTransformer"),
        ("model.backbone.depth", 18),
        ("model.backbone.strides", (1, 2, 2, 1)),
        ("model.backbone.dilations", (1, 1, 1, 2)),
        ("model.backbone.deep_stem", True),
        ("model.backbone.avg_down", True),
        ("model.backbone.plugins", [{"cfg": {"type": "ContextBlock"}}]),
        ("model.backbone.conv_cfg", {"type": "ConvWS"}),
        ("model.backbone.norm_cfg.type", "GN"),
        ("model.backbone.novelty", 1),
        ("model.neck.type", "PAFPN"),
        ("model.neck.norm_cfg", {"type": "BN"}),
        ("model.data_preprocessor.pad_value", 114),
        (f"{ANCHORS}.type", "LegacyAnchorGenerator"),
        ("model.rpn_head.bbox_coder.type", "LegacyDeltaXYWHBBoxCoder"),
        ("model.rpn_head.loss_cls.use_sigmoid", False),
        (f"{EXTRACTOR}.roi_layer.type", "RoIPool"),
        (f"{EXTRACTOR}.roi_layer.pool_mode", "max"),
        (f"{EXTRACTOR}.featmap_strides", [8, 16]),
        (f"{BOX_HEAD}.loss_cls.type", "SeesawLoss"),
        ("model.test_cfg.rcnn.nms.type", "soft_nms"),
        ("model.test_cfg.rcnn.nms.class_agnostic", True),
        ("model.test_cfg.rcnn.novelty", 1),
        (f"{RESIZE}.interpolation", "bicubic"),
        ("test_dataloader.dataset.pipeline.2.type", "Pad"),
    ],
)
def test_mmdetection_settings_are_refused_by_name(key, value):
    with pytest.raises(CheckpointError, match="is not supported") as caught:
        from_python(mmdetection_settings({key: value}))
    assert str(caught.value).replace("[", ".").replace("]", "").startswith(f"{key} = ")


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


def paths(value, prefix=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield ".".join((*prefix, str(key)))
        if isinstance(item, dict | list):
            yield from paths(item, (*prefix, str(key)))


@pytest.mark.parametrize("case", [DETECTRON2, MMDETECTION])
def test_fuzzed_configs_load_or_give_a_one_line_error(tmp_path, case):
    weights, config = save(narrow_tensors(case), tmp_path / "a.pth"), tmp_path / "config"
    rng, refused = random.Random(case), 0
    odd = [None, True, 0, -1, 3, 0.5, 10**30, "", "a\nb", [], [[]], [0], [[1], 2], {}, {"type": 1}]
    for attempt in range(40):
        if case == DETECTRON2:
            settings, write = json.loads(detectron2_config(NARROW_DETECTRON2)), json.dumps
        else:
            settings, write = mmdetection_settings(NARROW_MMDETECTION), as_python
        read = [path for path in paths(settings) if path.startswith(("MODEL", "model", "test_d"))]
        text = write(changed(settings, {rng.choice(read): rng.choice(odd)}))
        if attempt % 4 == 0:
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice("[]{}:,'\"\\&*!\n\0") + text[at + 1 :]
        config.write_text(text)
        try:
            resolve(weights, config=config)
        except ObjdetError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 10 < refused < 40
