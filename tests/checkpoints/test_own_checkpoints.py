import hashlib
import json
import os
import pickle
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

import objdet
from objdet import CheckpointError, ObjdetError
from objdet.checkpoints import resolve as resolving
from objdet.checkpoints.naming import own_classes, published_classes
from objdet.checkpoints.origins.recipe import zoo_spec
from objdet.checkpoints.resizing import with_image_size
from objdet.checkpoints.resolve import describe, resolve
from objdet.labels import LabelList
from objdet.results import coco
from objdet.specs import Stretch
from objdet.zoo import download
from objdet.zoo.manifest import Checksum, find_model
from testkit.reference import calibrate
from testkit.reference.agreement import Agreement
from testkit.reference.seeded import seeded_state_dict
from testkit.seeded_models import PHOTOS, recording
from tests.checkpoints.checkpoint_files import (
    CASES,
    DETECTRON2,
    MMDETECTION,
    NARROW_DETECTRON2,
    NARROW_MMDETECTION,
    as_python,
    custom_version_2,
    detectron2_config,
    layout,
    mmdetection_settings,
    narrow_tensors,
    save,
)

ON_CPU = {"device": "cpu", "precision": "fp32", "backend": "torch"}
FASTENERS = ("bolt", "nut", "washer", "wood screw")
PHOTO = "landscape.jpg"
BARE = {"weights": None, "weights_backbone": None}


@pytest.fixture(autouse=True)
def _free_the_disk(tmp_path):
    yield
    for path in tmp_path.glob("*.p*"):
        path.unlink()


def full_tensors(case):
    return seeded_state_dict(CASES / case / "layout.json")


def assert_agrees(model, expected, photo=PHOTO):
    agreement = Agreement()
    agreement.add(
        expected, model.predict(PHOTOS[photo], min_score=0.3).to_dict()["detections"], 0.3
    )
    assert agreement.holds, agreement
    assert agreement.matched == agreement.due >= 3, agreement
    assert np.median(agreement.box_errors) < 0.01, agreement


def assert_as_recorded(model, case, photos=(PHOTO,)):
    for photo in photos:
        assert_agrees(model, recording(case)["photos"][photo]["detections"], photo)


def test_detectron2_training_output(tmp_path):
    trainer = {"_trainer": {"optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}}}}
    content = {"model": full_tensors(DETECTRON2), "trainer": trainer, "iteration": 2999}
    (tmp_path / "config.yaml").write_bytes((CASES / DETECTRON2 / "config.yaml").read_bytes())
    model = objdet.load(str(save(content, tmp_path / "model_final.pth")), **ON_CPU)
    assert model.labels == ("class_0", "class_1", "class_2", "class_3", "class_4")
    assert_as_recorded(model, DETECTRON2, PHOTOS)


def test_mmdetection_training_output(tmp_path):
    meta = {"cfg": (CASES / MMDETECTION / "config.txt").read_text()}
    path = save({"meta": meta, "state_dict": full_tensors(MMDETECTION)}, tmp_path / "epoch_2.pth")
    model = objdet.load(path, **ON_CPU)
    assert model.labels == FASTENERS
    assert_as_recorded(model, MMDETECTION, PHOTOS)


# Each variation below rewrites a recorded network as another that computes the same function.


def with_idle_offsets(tensors, block, offsets, groups):
    """Make a block's 3x3 modulated and deformable: no shift, and every tap at half of twice."""
    weight = tensors[f"{block}.conv2.weight"]
    tensors[f"{block}.conv2.weight"] = 2 * weight
    tensors[f"{block}.{offsets}.weight"] = torch.zeros(27 * groups, len(weight), 3, 3)
    tensors[f"{block}.{offsets}.bias"] = torch.zeros(27 * groups)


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


TORCHVISION_CONFIG = {
    "min_size": [160, 192],
    "max_size": 240,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.3, 0.2, 0.25],
    "rpn_post_nms_top_n_test": 60,
    "rpn_nms_thresh": 0.5,
    "box_nms_thresh": 0.3,
    "bbox_reg_weights": [5, 5, 4, 4],
}


@pytest.mark.parametrize("customised", [False, True], ids=["as in the tutorial", "with a config"])
def test_a_torchvision_fine_tune_agrees_with_torchvision(tmp_path, customised):
    torchvision = pytest.importorskip("torchvision")
    detection = torchvision.models.detection
    arguments, options = (
        {"min_size": 240, "max_size": 400},
        {"config": "defaults", "image_size": 240},
    )
    if customised:
        anchors = {"sizes": [[8 << n, 12 << n] for n in range(5)], "aspect_ratios": [[0.4, 2]] * 5}
        generator = detection.rpn.AnchorGenerator(**anchors)
        arguments = TORCHVISION_CONFIG | {"rpn_anchor_generator": generator}
        options = {"config": tmp_path / "mine.json"}
        options["config"].write_text(
            json.dumps(TORCHVISION_CONFIG | {"rpn_anchor_generator": anchors})
        )
    original = detection.maskrcnn_resnet50_fpn(**BARE, **arguments).eval()
    original.roi_heads.box_predictor = detection.faster_rcnn.FastRCNNPredictor(1024, 3)
    original.roi_heads.mask_predictor = detection.mask_rcnn.MaskRCNNPredictor(256, 128, 3)
    image = torchvision.transforms.functional.to_tensor(Image.open(PHOTOS[PHOTO]))
    spreads = {"bbox_pred": 0.3, "cls_score": 2.0, "mask_fcn_logits": 3.0}
    calibrate.calibrate(
        original, calibrate.initial_layout(original), lambda: original([image]), spreads
    )
    with torch.no_grad():
        (found,) = original([image])
    masks = coco_mask.encode(
        np.asfortranarray((found["masks"][:, 0] >= 0.5).permute(1, 2, 0).byte())
    )
    expected = [
        {"class_id": int(label) - 1, "score": float(score), "box": box.tolist(), "mask": mask}
        for label, score, box, mask in zip(
            found["labels"], found["scores"], found["boxes"], masks, strict=True
        )
        if score > 0.3
    ]
    path = save({"model": original.state_dict(), "epoch": 9}, tmp_path / "checkpoint.pth")
    model = objdet.load(path, labels=["__background__", "cup", "cat"], **options, **ON_CPU)
    assert model.labels == ("cup", "cat")
    assert_agrees(model, expected)
    sources = {what: source for what, _, source in describe(path, **options)}
    assert "torchvision's defaults" in sources["anchors"]
    if customised:
        with pytest.raises(CheckpointError, match=r"4 anchors a cell.*config="):
            resolve(path, config="defaults")


def torchvision_tensors(build):
    """A network's tensors, as views of a single 1 so that they cost nothing."""
    detection = pytest.importorskip("torchvision").models.detection
    with torch.device("meta"):
        state = build(detection).state_dict()
    return {key: torch.ones(()).expand(tensor.shape) for key, tensor in state.items()}


@pytest.fixture
def resolve_tensors(monkeypatch, tmp_path):
    """Like `resolve`, on a file called `name` that would hold `tensors`."""

    def run(tensors, name="mine.pth", extras=None, zoo=None, **options):
        path = tmp_path / name
        path.touch()
        checkpoint = resolving.Checkpoint(path, tensors, extras or {})
        monkeypatch.setattr(resolving, "read_checkpoint", lambda _: checkpoint)
        return resolve(zoo, weights=path, **options) if zoo else resolve(path, **options)

    return run


@pytest.mark.parametrize(
    ("builder", "name", "classes"),
    [
        ("fasterrcnn_resnet50_fpn", "faster_rcnn_resnet50_torchvision", 3),
        ("maskrcnn_resnet50_fpn_v2", "mask_rcnn_resnet50_v2_torchvision", 3),
        ("retinanet_resnet50_fpn", "retinanet_resnet50_torchvision", 4),
    ],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_torchvision_architectures_are_read_from_shapes(
    resolve_tensors, builder, name, classes, frozen
):
    tensors = torchvision_tensors(lambda module: getattr(module, builder)(num_classes=4, **BARE))
    tensors = {k: v for k, v in tensors.items() if not (frozen and k.endswith("_tracked"))}
    spec = resolve_tensors(tensors, config={"weights": "DEFAULT"}).spec
    assert spec == resolve_tensors(tensors, zoo=name).spec
    assert spec.classes == classes
    assert spec.norm_eps == (0 if frozen and "v2" not in name else 1e-5)
    assert resolve_tensors(tensors, config="defaults").spec == spec.replace(norm_eps=1e-5)
    for options in ({}, {"image_size": 600}, {"labels": ["a", "b", "c"]}):
        with pytest.raises(CheckpointError, match='config="defaults"'):
            resolve_tensors(tensors, **options)


def test_a_torchvision_resnext(resolve_tensors):
    def build(module):
        backbone = module.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnext50_32x4d", weights=None
        )
        return module.FasterRCNN(backbone, num_classes=2)

    backbone = resolve_tensors(torchvision_tensors(build), config="defaults").spec.network.backbone
    assert (backbone.blocks, backbone.groups, backbone.group_width) == ((3, 4, 6, 3), 32, 4)


@pytest.mark.parametrize(
    ("builder", "cause"),
    [
        ("retinanet_resnet50_fpn_v2", "GroupNorm"),
        ("keypointrcnn_resnet50_fpn", "Keypoint R-CNN"),
        ("fcos_resnet50_fpn", "FCOS"),
        ("ssd300_vgg16", "SSD"),
        ("fasterrcnn_mobilenet_v3_large_fpn", "MobileNet"),
    ],
)
def test_other_torchvision_networks_are_named(resolve_tensors, builder, cause):
    with pytest.raises(CheckpointError, match=cause):
        resolve_tensors(torchvision_tensors(lambda module: getattr(module, builder)(**BARE)))


@cache
def hollow(case):
    return {key: torch.ones(()).expand(entry["shape"]) for key, entry in layout(case).items()}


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


def test_rtodlab_gives_its_size_and_takes_anchors(resolve_tensors, tmp_path):
    extras = {"args": {"img_size": 416, "model": "yolov2"}}
    (config := tmp_path / "mine.json").write_text(json.dumps({"anchor_size": [[10, 20]] * 5}))
    spec = resolve_tensors(hollow("yolov2_darknet19"), extras=extras, config=config).spec
    assert spec.preprocess.size == Stretch(height=416, width=416)
    assert spec.network.anchors.cell(0) == [(10, 20)] * 5


def test_unused_names_leave_yolacts_other_scores_alone(tmp_path):
    path = save(full_tensors("yolact_resnet50"), tmp_path / "bolts_9_100.pth")
    names = [f"part {number}" for number in range(70)] + ["N/A"] * 10
    model = objdet.load("yolact_resnet50", weights=path, labels=names, **ON_CPU)
    recorded = recording("yolact_resnet50")["photos"][PHOTO]["detections"]
    kept = [found for found in recorded if found["class_id"] < 70]
    assert len(kept) < len(recorded) < 100
    assert_agrees(model, kept)


def test_only_the_published_name_gets_cocos_names(resolve_tensors):
    tensors, name = hollow("yolact_resnet50"), "yolact_resnet50_54_800000.pth"
    assert resolve_tensors(tensors, name).labels == coco.LABELS
    assert resolve_tensors(tensors, name, zoo="yolact_resnet50").labels == coco.LABELS
    assert resolve_tensors(tensors, name, labels=["nut"]).labels == ("nut",)
    assert resolve_tensors(tensors, zoo="yolact_resnet50").labels[79] == "class_79"


def test_a_checksum_outranks_the_name(tmp_path, monkeypatch):
    entry = find_model("mask_rcnn_resnet50_detectron2")
    tensors = narrow_tensors(DETECTRON2) | {
        "roi_heads.box_predictor.cls_score.weight": torch.zeros(81, 64),
        "roi_heads.box_predictor.cls_score.bias": torch.zeros(81),
        "roi_heads.box_predictor.bbox_pred.weight": torch.zeros(320, 64),
        "roi_heads.box_predictor.bbox_pred.bias": torch.zeros(320),
    }
    data = pickle.dumps({"model": {key: value.numpy() for key, value in tensors.items()}})
    (renamed := tmp_path / "renamed.pkl").write_bytes(data)
    (impostor := tmp_path / entry.source.filename).write_bytes(data + b" ")
    config = tmp_path / "narrow.yaml"
    config.write_text(detectron2_config(NARROW_DETECTRON2 | {"MODEL.ROI_HEADS.NUM_CLASSES": 80}))
    entry = entry.replace(
        spec=resolve(renamed, config=config).spec,
        checksum=Checksum(algorithm="md5", digest=hashlib.md5(data).hexdigest()[:6]),
    )
    monkeypatch.setattr(resolving, "list_models", lambda: [entry])
    monkeypatch.setattr(resolving, "find_model", lambda _: entry)
    assert resolve(renamed).labels == resolve(renamed, config=config).labels == coco.LABELS
    assert resolve(entry.name, weights=renamed).labels == coco.LABELS
    assert resolve(entry.name, weights=impostor).labels[0] == "class_0"
    with pytest.raises(CheckpointError, match="classes= to predict"):
        resolve(entry.name, weights=renamed, labels=["cat", "dog"])

    monkeypatch.setenv("OBJDET_CACHE", str(tmp_path))
    download.cache_path(entry).parent.mkdir(parents=True)
    os.link(renamed, download.cache_path(entry))
    assert resolve(entry.name).labels == coco.LABELS
    renamed.write_bytes(data[:5000])
    with pytest.raises(CheckpointError, match=r"cut short.*delete that file"):
        resolve(entry.name)


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("yolact_resnet50", 0, 79),
        ("faster_rcnn_resnet50_torchvision", 0, 89),
        ("detr_resnet50", 1, 90),
    ],
)
def test_cocos_classes_among_published_outputs(name, first, last):
    names = published_classes(find_model(name), None).names
    assert (names[first], names[last], len(names)) == ("person", "toothbrush", 80)


RETINANET, RCNN = "retinanet_resnet50_torchvision", "faster_rcnn_resnet50_torchvision"


@pytest.mark.parametrize(
    ("name", "outputs", "labels", "expected"),
    [
        (RETINANET, 3, None, {0: "class_0", 1: "class_1", 2: "class_2"}),
        (RETINANET, 91, LabelList(("background", "a")), {1: "a"}),
        (RETINANET, 91, LabelList(("a", "b"), (0, 1)), {0: "a", 1: "b"}),
        (RETINANET, 91, LabelList(("a", "b"), (1, 2)), {1: "a", 2: "b"}),
        (RETINANET, 91, LabelList(("bg", "b"), (0, 1)), {1: "b"}),
        (RETINANET, 4, LabelList(("a", "b"), (0, 3)), {0: "a", 3: "b"}),
        (RCNN, 90, LabelList(("fasteners", "bolt", "nut"), (0, 1, 2)), {0: "bolt", 1: "nut"}),
        (RCNN, 90, LabelList(("a", "b"), (3, 8)), {2: "a", 7: "b"}),
        (RCNN, 2, LabelList(("a", "b"), (0, 1), True), {0: "a", 1: "b"}),
        (RCNN, 2, LabelList(("a", "b"), (5, 9)), {0: "a", 1: "b"}),
        ("detr_resnet50", 91, LabelList(("a", "b"), (1, 2)), {1: "a", 2: "b"}),
        (RETINANET, 1, None, {0: "class_0"}),
        (RETINANET, 3, LabelList(("a", "b")), {1: "a", 2: "b"}),
        (RETINANET, 3, LabelList(("__background__", "a", "b")), {1: "a", 2: "b"}),
        (RETINANET, 3, LabelList(("a", "b", "c")), {0: "a", 1: "b", 2: "c"}),
        (RETINANET, 6, LabelList(("a", "b"), (2, 5)), {2: "a", 5: "b"}),
        (RCNN, 5, LabelList(("a", "b"), (2, 5)), {1: "a", 4: "b"}),
        (RCNN, 2, LabelList(("all", "a", "b"), (0, 1, 2)), {0: "a", 1: "b"}),
        (RCNN, 3, LabelList(("BG", "a", "N/A", "b")), {0: "a", 2: "b"}),
        (RCNN, 90, LabelList(("background", "a")), {0: "a"}),
        ("retinanet_resnet50_mmdet", 2, LabelList(("a", "b", "background")), {0: "a", 1: "b"}),
        ("retinanet_resnet50_mmdet", 2, LabelList(("background", "a")), {0: "background", 1: "a"}),
        ("retinanet_resnet50_mmdet", 80, LabelList(("a", "b")), {0: "a", 1: "b"}),
    ],
)
def test_names_go_to_the_right_outputs(name, outputs, labels, expected):
    spec = zoo_spec(name).replace(classes=outputs)
    assert own_classes(spec, find_model(name).origin, labels, (), "").names == expected


@pytest.mark.parametrize(
    ("name", "outputs", "labels", "cause"),
    [
        ("retinanet_resnet50_mmdet", 80, LabelList(coco.LABELS[1:]), "79 names"),
        ("yolact_resnet50", 80, LabelList(coco.LABELS[1:]), "79 names"),
        ("yolact_resnet50", 4, LabelList(("a", "b", "c")), "3 names"),
        ("detr_resnet50", 91, LabelList(coco.LABELS), "80 names"),
        (RCNN, 90, LabelList(coco.LABELS), "80 names"),
        (RCNN, 3, LabelList(("background", "a", "b")), "2 names"),
        (RETINANET, 91, LabelList(("a", "b")), "began at 0 or at 1"),
        (RETINANET, 3, LabelList(("a", "b"), (0, 1)), "added 1"),
        (RCNN, 3, LabelList(("all", "a", "b"), (0, 1, 2), False), "added 1"),
        (RCNN, 90, LabelList(("a", "b"), (0, 1), True), "added 1"),
        ("yolact_resnet50", 80, LabelList(("all", "a"), (0, 1), False), "added 1"),
    ],
)
def test_names_that_could_be_shifted_are_refused(name, outputs, labels, cause):
    spec = zoo_spec(name).replace(classes=outputs)
    with pytest.raises(CheckpointError, match=cause):
        own_classes(spec, find_model(name).origin, labels, (), "")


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


def test_weights_may_be_a_folder_with_the_published_files_name(tmp_path):
    (tmp_path / "model.safetensors").write_text("<html>")
    with pytest.raises(CheckpointError, match=r"model\.safetensors is an HTML"):
        resolve("detr_resnet50", weights=tmp_path)


def test_a_config_for_other_classes_is_refused(resolve_tensors, tmp_path):
    (tmp_path / "config.yaml").write_text(detectron2_config({"MODEL.ROI_HEADS.NUM_CLASSES": 80}))
    with pytest.raises(CheckpointError, match=r"5 classes, but MODEL.ROI_HEADS.NUM_CLASSES is 80"):
        resolve_tensors(hollow(DETECTRON2))


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ("backbone.bottom_up.a roi_heads.box_predictor.2.cls_score.weight", "Cascade R-CNN"),
        ("backbone.res2.0.conv1.weight roi_heads.res5.0.conv1.weight", "C4 R-CNN"),
        ("proposal_generator.a backbone.res5.0.conv1.weight", "DC5"),
        ("backbone.bottom_up.a roi_heads.keypoint_head.conv_fcn1.weight", "Keypoint R-CNN"),
        ("backbone.bottom_up.a sem_seg_head.predictor.weight", "panoptic"),
        ("rpn_head.rpn_cls.weight roi_head.bbox_head.0.fc_cls.weight", "Cascade R-CNN"),
        ("rpn_head.rpn_cls.weight bbox_head.fc_cls.weight", "MMDetection 1.x"),
        ("conv1_w res2_0_branch1_w", "Caffe2"),
        ("conv1.weight layer1.0.conv1.weight fc.weight", "image classifier"),
        ("class_labels_classifier.weight", "hf:"),
        ("encoder.weight", "not a detector"),
    ],
)
def test_other_networks_are_named(resolve_tensors, keys, kind):
    with pytest.raises(CheckpointError, match=kind):
        resolve_tensors(dict.fromkeys(keys.split(), torch.ones(1)))


def test_image_size_moves_the_input_and_not_the_anchors():
    for name in ("yolact_resnet50", "yolov2_darknet19", "retinanet_resnet50_mmdet"):
        assert with_image_size(zoo_spec(name), 400).network == zoo_spec(name).network
    size = with_image_size(zoo_spec("detr_resnet50"), 600).preprocess.size
    assert (size.shorter, size.longer) == (600, 1000)
    ssd = zoo_spec("ssd300_vgg16_mmdet")
    assert with_image_size(ssd, 300) == ssd
    with pytest.raises(ObjdetError, match="SSD300"):
        with_image_size(ssd, 512)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("yolact_resnet10", {}, "nearest names are yolact_resnet101"),
        ("output/model_final.pth", {}, "No such file"),
        ("https://example.invalid/a.pth", {}, "never fetches"),
        (None, {}, "must be a path"),
        ("a.pth", {"weights": "b.pth"}, "goes with a zoo name"),
        ("yolact_resnet50", {"config": "a.yaml"}, "pass the checkpoint's path"),
        ("a.pth", {"config": 3}, "a path, a dict"),
        ("a.pth", {"config": "{min_size: 600}"}, "not valid JSON"),
        ("yolact_resnet50", {"labels": ["cat"]}, "80 classes"),
        ("ssd300_vgg16_mmdet", {"image_size": 512}, "SSD300"),
        *(
            ("yolact_resnet50", {"image_size": size}, "image_size")
            for size in (0, 10**6, 1.5, (5, 5))
        ),
    ],
)
def test_bad_arguments_fail_before_any_download(monkeypatch, model, options, cause):
    monkeypatch.delattr(download, "fetch")
    with pytest.raises(ObjdetError, match=cause):
        resolve(model, **options)
