import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

import objdet
from objdet import CheckpointError
from objdet.checkpoints.resolve import describe, resolve
from testkit.reference import calibrate
from testkit.seeded_models import PHOTOS
from tests.checkpoints.checkpoint_files import (
    save,
)
from tests.checkpoints.support import (
    ON_CPU,
    PHOTO,
    assert_agrees,
)

BARE = {"weights": None, "weights_backbone": None}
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


@pytest.mark.parametrize(
    ("builder", "name", "classes"),
    [
        ("fasterrcnn_resnet50_fpn", "faster_rcnn_resnet50_torchvision", 3),
        ("maskrcnn_resnet50_fpn_v2", "mask_rcnn_resnet50_v2_torchvision", 3),
        ("retinanet_resnet50_fpn", "retinanet_resnet50_torchvision", 4),
        ("retinanet_resnet50_fpn_v2", "retinanet_resnet50_v2_torchvision", 4),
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
        ("keypointrcnn_resnet50_fpn", "Keypoint R-CNN"),
        ("fcos_resnet50_fpn", "FCOS"),
        ("ssd300_vgg16", "SSD"),
        ("fasterrcnn_mobilenet_v3_large_fpn", "MobileNet"),
    ],
)
def test_other_torchvision_networks_are_named(resolve_tensors, builder, cause):
    with pytest.raises(CheckpointError, match=cause):
        resolve_tensors(torchvision_tensors(lambda module: getattr(module, builder)(**BARE)))
