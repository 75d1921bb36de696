import json
import pickle
import re

import pytest
import torch
import yaml

import objdet
from objdet import CheckpointError
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origins import detectron2
from objdet.checkpoints.recipe import Hints, zoo_spec
from objdet.checkpoints.resolve import resolve
from testkit.seeded_models import PHOTOS
from tests.checkpoints.checkpoint_files import (
    CASES,
    DETECTRON2,
    NARROW_DETECTRON2,
    detectron2_config,
    narrow_tensors,
    save,
)
from tests.checkpoints.support import (
    ON_CPU,
    STOCK_DETECTRON2,
    as_zoo_model,
    assert_as_recorded,
    assert_is_zoo_model,
    full_tensors,
    hollow,
    setting,
    with_idle_offsets,
)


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
        ("MODEL.RESNETS.DEPTH", 200),
        ("MODEL.RESNETS.NORM", "IN"),
        ("MODEL.RESNETS.RES5_DILATION", 2),
        ("MODEL.RESNETS.DEEP_STEM", True),
        ("MODEL.FPN.NORM", "IN"),
        ("MODEL.FPN.IN_FEATURES", ["res2", "res5"]),
        ("MODEL.ANCHOR_GENERATOR.NAME", "RotatedAnchorGenerator"),
        ("MODEL.ANCHOR_GENERATOR.SIZES", [[32], [64]]),
        ("MODEL.PROPOSAL_GENERATOR.NAME", "RRPN"),
        ("MODEL.RPN.IN_FEATURES", ["p3", "p4"]),
        ("MODEL.ROI_HEADS.NAME", "RROIHeads"),
        ("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIPool"),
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


def test_detectron2_training_output(tmp_path):
    trainer = {"_trainer": {"optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}}}}
    content = {"model": full_tensors(DETECTRON2), "trainer": trainer, "iteration": 2999}
    (tmp_path / "config.yaml").write_bytes((CASES / DETECTRON2 / "config.yaml").read_bytes())
    model = objdet.load(str(save(content, tmp_path / "model_final.pth")), **ON_CPU)
    assert model.labels == ("class_0", "class_1", "class_2", "class_3", "class_4")
    assert_as_recorded(model, DETECTRON2, PHOTOS)


def test_detectron2_with_rgb_input_and_modulated_stages(tmp_path):
    tensors, stem = full_tensors(DETECTRON2), "backbone.bottom_up.stem.conv1.weight"
    tensors[stem] = tensors[stem].flip(1) * torch.tensor([2.0, 4.0, 8.0]).view(3, 1, 1)
    for block in range(3):
        with_idle_offsets(tensors, f"backbone.bottom_up.res5.{block}", "conv2_offset", groups=1)
    changes = {
        "INPUT.FORMAT": "RGB",
        "MODEL.PIXEL_MEAN": [123.675, 116.28, 103.53],
        "MODEL.PIXEL_STD": [2, 4, 8],
        "MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False, False, False, True],
        "MODEL.RESNETS.DEFORM_MODULATED": True,
    }
    (tmp_path / "mine.yaml").write_text(detectron2_config(changes))
    model = objdet.load(save(tensors, tmp_path / "a.pth"), config=tmp_path / "mine.yaml", **ON_CPU)
    assert_as_recorded(model, DETECTRON2)


def test_a_config_for_other_classes_is_refused(resolve_tensors, tmp_path):
    (tmp_path / "config.yaml").write_text(detectron2_config({"MODEL.ROI_HEADS.NUM_CLASSES": 80}))
    with pytest.raises(CheckpointError, match=r"5 classes, but MODEL.ROI_HEADS.NUM_CLASSES is 80"):
        resolve_tensors(hollow(DETECTRON2))
