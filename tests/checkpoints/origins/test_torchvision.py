"""The torchvision models against torchvision's own classes, run live."""

import json
import re
from functools import partial

import pytest
import torch
from torchvision.models import detection, resnet
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

import objdet
from objdet.checkpoints.resolve import describe
from testkit import torchvision_models
from testkit.parity import assert_faithful, assert_same
from testkit.seeded_models import PHOTOS

SIZE = {"min_size": 400, "max_size": 666}
ON_CPU = {"device": "cpu", "precision": "fp32", "backend": "torch"}
PLAIN = {"image_size": 400, **ON_CPU}
PHOTO = PHOTOS["landscape.jpg"]


def as_first_published(tensors):
    """The key names of the first version's files, whose frozen norms count no batches."""
    for old, new in [
        (r"(inner_blocks|layer_blocks)\.(\d)\.0\.", r"\1.\2."),
        (r"rpn\.head\.conv\.0\.0\.", "rpn.head.conv."),
        (r"mask_head\.(\d)\.0\.", lambda match: f"mask_head.mask_fcn{int(match[1]) + 1}."),
        (r"_head\.conv\.(\d)\.0\.", lambda match: f"_head.conv.{2 * int(match[1])}."),
    ]:
        tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    return {key: tensor for key, tensor in tensors.items() if "num_batches" not in key}


@pytest.mark.parametrize("name", torchvision_models.BUILDERS)
def test_agrees_with_torchvision(name, tmp_path):
    peer = torchvision_models.seeded(name, **SIZE)
    torch.save(peer.state_dict(), tmp_path / "seeded.pth")
    model = objdet.load(name, weights=tmp_path / "seeded.pth", **PLAIN)
    assert model.labels == tuple(
        f"class_{index}" for index in range(91 if "retinanet" in name else 90)
    )
    pairs = [
        (torchvision_models.detections(peer, photo, 0.3), model.predict(photo))
        for photo in PHOTOS.values()
    ]
    assert assert_faithful(pairs, 0.3).matched > 20

    if "v2" not in name:
        # Moving epsilon into the variances changes nothing only if objdet then adds none.
        tensors = as_first_published(peer.state_dict())
        for key in [key for key in tensors if key.endswith("running_var")]:
            gain = key.replace("running_var", "weight")
            tensors[key], tensors[gain] = (tensors[key] + 1e-5) * 1e-4, tensors[gain] * 1e-2
        torch.save(tensors, tmp_path / "old.pth")
        old = objdet.load(name, weights=tmp_path / "old.pth", **PLAIN)
        assert_same([pairs[0][1]], [old.predict(PHOTOS["landscape.jpg"])])


def small_backbone(**options):
    backbone = resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1], norm_layer=FrozenBatchNorm2d)
    first = options.pop("first_stage", 1)
    return detection.backbone_utils.BackboneWithFPN(
        backbone,
        {f"layer{stage}": str(stage - first) for stage in range(first, 5)},
        [128 << stage for stage in range(first, 5)],
        32,
        **options,
    )


def small_rcnn(**arguments):
    predictor = detection.faster_rcnn.FastRCNNPredictor(64, 4)
    side = arguments["box_roi_pool"].output_size[0] if "box_roi_pool" in arguments else 7
    head = detection.faster_rcnn.TwoMLPHead(32 * side**2, 64)
    model = detection.FasterRCNN(
        small_backbone(), box_head=head, box_predictor=predictor, **arguments
    )
    return torchvision_models.with_seeded_weights(model)


def assert_agrees(peer, path, photo=PHOTO, **options):
    torch.save(peer.state_dict(), path)
    model = objdet.load(path, **options, **ON_CPU)
    expected = torchvision_models.detections(peer, PHOTO, 0.3)
    assert assert_faithful([(expected, model.predict(photo))], 0.3).matched >= 10
    return expected


@pytest.mark.parametrize(
    "arguments",
    [
        {"fixed_size": (300, 140), "size_divisible": 64, "image_std": (1, 1, 1)},
        {
            "rpn_anchor_generator": detection.rpn.AnchorGenerator(
                [(8 << n, 12 << n) for n in range(5)], [(0.4, 2)] * 5
            ),
            "box_roi_pool": MultiScaleRoIAlign(["0"], 5, -1),
        },
        {"box_roi_pool": MultiScaleRoIAlign(list("01234"), 7, 1, canonical_level=5)},
        {"rpn_batch_size_per_image": 64, "box_fg_iou_thresh": 0.6, "rpn_score_thresh": 0.0},
    ],
    ids=["stretched", "anchors and one level", "other levels", "for training"],
)
def test_the_constructors_own_arguments_are_a_config(tmp_path, arguments):
    arguments = {"min_size": (128, 160), "max_size": 256} | arguments
    assert_agrees(small_rcnn(**arguments), tmp_path / "a.pth", config=arguments)


def test_a_model_trained_on_bgr_and_every_form_of_config(tmp_path):
    path, settings = tmp_path / "a.pth", {"min_size": 160, "channels": "bgr"}
    # The peer sees the photo's RGB, which is the BGR of its mirror in colour.
    mirror = objdet.read_image(PHOTO)[..., ::-1].copy()
    assert_agrees(small_rcnn(min_size=160), path, mirror, config=settings)
    (tmp_path / "mine.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    forms = [settings, json.dumps(settings), str(tmp_path / "mine.json")]
    assert len({tuple(row[:2] for row in describe(path, config=form)) for form in forms}) == 1
    with pytest.raises(objdet.CheckpointError, match="minsize = 1, colour = 2 are not supported"):
        describe(path, config={"minsize": 1, "colour": 2})


@pytest.mark.parametrize("start", [{}, {"weights": "DEFAULT"}])
def test_a_backbone_with_vanishing_variances_keeps_its_epsilon(tmp_path, start):
    peer = small_rcnn(min_size=160)
    norm = peer.backbone.body.layer1[0].bn1
    norm.running_var[:8], norm.weight[:8] = 1e-40, 0.003
    peer.backbone.body.layer1[0].conv1.weight.data[0], norm.running_mean[0] = 0, 1e-9
    norm.weight[0] = 1.0
    assert_agrees(peer, tmp_path / "a.pth", config={"min_size": 160} | start)


def test_a_retinanet_trained_with_labels_from_0_keeps_its_first_class(tmp_path):
    backbone = small_backbone(first_stage=2, extra_blocks=detection.retinanet.LastLevelP6P7(32, 32))
    peer = detection.RetinaNet(backbone, 2, min_size=160)
    torchvision_models.with_seeded_weights(peer, first_label=0)
    expected = assert_agrees(peer, tmp_path / "a.pth", config={"min_size": 160})
    assert any(row["class_id"] == 0 for row in expected)


def shallow_backbone(name="resnet18", **options):
    return detection.backbone_utils.resnet_fpn_backbone(backbone_name=name, weights=None, **options)


@pytest.mark.parametrize(
    "build",
    [
        lambda size: detection.MaskRCNN(shallow_backbone(), 4, rpn_post_nms_top_n_test=50, **size),
        lambda size: detection.RetinaNet(shallow_backbone(), 4, **size),
        lambda size: detection.RetinaNet(
            shallow_backbone(
                "resnet34",
                returned_layers=[2, 3, 4],
                extra_blocks=detection.retinanet.LastLevelP6P7(256, 256),
            ),
            4,
            **size,
        ),
    ],
    ids=["Mask R-CNN", "RetinaNet on five levels from P2", "RetinaNet on ResNet-34"],
)
def test_a_detector_on_a_shallow_resnet(tmp_path, build):
    config = {"min_size": 128}
    peer = torchvision_models.with_seeded_weights(build(config))
    if isinstance(peer, detection.MaskRCNN):
        config["rpn_post_nms_top_n_test"] = 50
    assert_agrees(peer, tmp_path / "a.pth", config=config)


def test_a_second_version_retinanet_whose_new_class_head_has_no_norm(tmp_path):
    backbone = small_backbone(first_stage=2, extra_blocks=detection.retinanet.LastLevelP6P7(32, 32))
    head = detection.retinanet.RetinaNetHead(32, 9, 91, partial(torch.nn.GroupNorm, 32))
    head.classification_head = detection.retinanet.RetinaNetClassificationHead(32, 9, 4)
    peer = detection.RetinaNet(backbone, 4, min_size=160, head=head)
    assert_agrees(
        torchvision_models.with_seeded_weights(peer), tmp_path / "a.pth", config={"min_size": 160}
    )


def test_groupnorm_elsewhere_needs_its_groups(tmp_path):
    norm, config = partial(torch.nn.GroupNorm, 4), {"min_size": 128, "rpn_post_nms_top_n_test": 50}
    body = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], norm_layer=norm)
    stages = {f"layer{n + 1}": str(n) for n in range(4)}
    backbone = detection.backbone_utils.BackboneWithFPN(
        body, stages, [64, 128, 256, 512], 32, norm_layer=norm
    )
    head = detection.faster_rcnn.FastRCNNConvFCHead((32, 7, 7), [32], [1024], norm)
    peer = torchvision_models.with_seeded_weights(
        detection.FasterRCNN(backbone, 4, box_head=head, **config)
    )
    assert_agrees(peer, tmp_path / "a.pth", config=config | {"norm_groups": 4})
    with pytest.raises(objdet.CheckpointError, match="norm_groups"):
        describe(tmp_path / "a.pth", config=config)
