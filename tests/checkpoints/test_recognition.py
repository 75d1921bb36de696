import pytest
import torch

from objdet import CheckpointError


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ("backbone.res2.0.conv1.weight roi_heads.res5.0.conv1.weight", "C4 R-CNN"),
        ("proposal_generator.a backbone.res5.0.conv1.weight", "DC5"),
        ("backbone.bottom_up.a roi_heads.keypoint_head.conv_fcn1.weight", "Keypoint R-CNN"),
        ("backbone.bottom_up.a sem_seg_head.predictor.weight", "panoptic"),
        (
            "rpn_head.rpn_cls.weight roi_head.mask_head.0.conv_res.conv.weight",
            "Hybrid Task Cascade",
        ),
        ("neck.a bbox_head.head_module.rtm_cls.0.weight", "MMYOLO"),
        ("neck.a backbone.layers.0.blocks.0.attn.qkv.weight", "Microsoft"),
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
