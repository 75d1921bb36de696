import pytest
import torch

import objdet
from objdet.checkpoints.convert import convert, count_classes
from objdet.checkpoints.origins import ORIGINS
from objdet.zoo.manifest import find_model
from testkit.seeded_models import hollow_state_dict

DETECTRON2, YOLACT = "retinanet_resnet50_detectron2", "yolact_resnet50"


def converted(name, tensors, kept=None):
    entry = find_model(name)
    return convert(tensors, entry.spec, ORIGINS[entry.origin], kept)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        (DETECTRON2, "anchor_generator.cell_anchors.4"),
        (DETECTRON2, "pixel_mean"),
        ("mask_rcnn_resnet50_detectron2", "proposal_generator.anchor_generator.cell_anchors.0"),
        (YOLACT, "fpn.downsample_layers.2.weight"),
        (YOLACT, "backbone.layer1.0.conv1.weight"),
    ],
)
def test_stale_tensors_are_passed_over(name, extra):
    tensors = hollow_state_dict(name)
    _, with_extra = converted(name, {**tensors, extra: torch.ones(3)})
    assert with_extra.keys() == converted(name, tensors)[1].keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backbone.bn1.running_var": None}, "lacks the tensor backbone.bn1.running_var"),
        ({"proto_net.8.bias": None}, "lacks the tensor proto_net.8.bias"),
        ({"backbone.conv1.bias": torch.ones(64)}, "no place for the tensor backbone.conv1.bias"),
        ({"proto_net.0.weight": torch.ones(2, 2)}, r"proto_net.0.weight has the shape \[2, 2\]"),
        ({"proto_net.8.bias": torch.full([256], torch.nan)}, "proto_net.8.bias holds NaN"),
        ({"backbone.bn1.running_var": -torch.ones(64)}, "running_var holds a variance"),
    ],
)
def test_any_other_mismatch_names_its_tensor(change, message):
    tensors = {**hollow_state_dict(YOLACT), **change}
    with pytest.raises(objdet.CheckpointError, match=message):
        converted(YOLACT, {key: tensor for key, tensor in tensors.items() if tensor is not None})


def test_a_tensor_under_two_spellings_is_refused():
    name = "ssd300_vgg16_mmdet"
    with pytest.raises(objdet.CheckpointError, match="two spellings"):
        converted(name, hollow_state_dict(name) | {"backbone.l2_norm.weight": torch.ones(512)})


def test_the_background_moves_behind_the_kept_and_unused_classes():
    tensors = hollow_state_dict(YOLACT)
    tensors["prediction_layers.0.conf_layer.bias"] = torch.arange(243.0)
    assert count_classes(tensors, find_model(YOLACT).spec, ORIGINS["yolact"]) == 80
    spec, weights = converted(YOLACT, tensors, kept=[4, 2])
    rows = weights["body.classifier.bias"].view(3, 81)
    assert (spec.classes, spec.unused_classes) == (2, 78)
    assert rows[:, :2].tolist() == [[5, 3], [86, 84], [167, 165]]
    assert sorted(rows[1].tolist()) == list(range(81, 162))


def test_detectron2_norms_may_lack_statistics():
    tensors = hollow_state_dict(DETECTRON2)
    _, weights = converted(DETECTRON2, {k: v for k, v in tensors.items() if "running" not in k})
    assert weights["body.backbone.stem.bias"].unique().tolist() == [1]


def test_older_mmdetection_spellings():
    tensors = {}
    for key, tensor in hollow_state_dict("ssd300_vgg16_mmdet").items():
        parts = key.split(".")
        if "extra_layers" in key:
            key = f"backbone.extra.{2 * int(parts[2]) + int(parts[3])}.{parts[-1]}"
        elif key.startswith("bbox_head"):
            key = ".".join([*parts[:3], parts[-1]])
        tensors[key.replace("neck.l2_norm", "backbone.l2_norm")] = tensor
    assert "body.backbone.extras.3.1.weight" in converted("ssd300_vgg16_mmdet", tensors)[1]

    name = "mask_rcnn_resnet50_dcn_mmdet"
    tensors = {k.replace(".conv_offset", "_offset"): v for k, v in hollow_state_dict(name).items()}
    assert "body.backbone.stages.1.0.conv2.offsets.weight" in converted(name, tensors)[1]


@pytest.mark.parametrize("depth", [50, 101])
def test_detectron2_models_without_a_recording_take_their_layout(depth):
    backbone = hollow_state_dict(f"retinanet_resnet{depth}_detectron2")
    tensors = hollow_state_dict("mask_rcnn_resnet50_detectron2")
    tensors |= {key: tensor for key, tensor in backbone.items() if "bottom_up" in key}
    assert (
        "roi_heads.mask_logits.weight"
        in converted(f"mask_rcnn_resnet{depth}_detectron2", tensors)[1]
    )
    tensors = {key: tensor for key, tensor in tensors.items() if "mask_head" not in key}
    spec, _ = converted(f"faster_rcnn_resnet{depth}_detectron2", tensors)
    recorded = find_model("mask_rcnn_resnet50_detectron2").spec
    network = recorded.network.replace(backbone=spec.network.backbone, mask_head=None)
    assert spec == recorded.replace(network=network)
