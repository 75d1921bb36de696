"""RTMDet's settings: each one against the plain network, or refused by name."""

import argparse

import pytest
import torch

import objdet
from objdet import CheckpointError
from objdet.checkpoints.recipe import zoo_spec
from objdet.checkpoints.resolve import describe, resolve
from testkit.parity import assert_same
from testkit.plain.rtmdet import PlainRTMDet
from testkit.reference.configs import ABSENT, case_config, published_rtmdet, rtmdet_size
from testkit.seeded_models import PHOTOS
from tests.checkpoints.checkpoint_files import as_python, save
from tests.checkpoints.support import ON_CPU, assert_finds, assert_refused, from_python, hollow

BOXES, MASKS = "rtmdet_tiny_mmdet", "rtmdet_ins_small_mmdet"
BACKBONE, NECK, HEAD, TEST = (
    f"model.{part}" for part in ("backbone", "neck", "bbox_head", "test_cfg")
)
RESIZE, PAD = (f"test_dataloader.dataset.pipeline.{step}" for step in (1, 2))
PARTS = BACKBONE, NECK, HEAD
SMALL = rtmdet_size(0.125, 0.167, 1) | {
    f"{HEAD}.num_classes": 3,
    f"{RESIZE}.scale": (192, 192),
    f"{PAD}.size": (192, 192),
}
VARIANTS = {
    "deeper, with exp": (BOXES, rtmdet_size(0.125, 0.67, 2) | {f"{HEAD}.exp_on_reg": True}),
    "upstream's defaults": (
        BOXES,
        {f"{part}.{key}": ABSENT for part in PARTS for key in ("norm_cfg", "act_cfg")}
        | {f"{HEAD}.{key}": ABSENT for key in ("exp_on_reg", "share_conv", "with_objectness")}
        | {f"{HEAD}.anchor_generator.offset": ABSENT, f"{PAD}.pad_val": ABSENT},
    ),
    "other norms and activations": (
        BOXES,
        {
            f"{BACKBONE}.norm_cfg": {"type": "BN", "eps": 1e-3, "momentum": 0.03},
            f"{NECK}.norm_cfg.eps": 3e-3,
            f"{HEAD}.norm_cfg": {"type": "GN", "num_groups": 4},
            f"{BACKBONE}.act_cfg": {"type": "LeakyReLU", "negative_slope": 0.1},
            f"{NECK}.act_cfg": {"type": "HSwish"},
            f"{HEAD}.act_cfg": None,
        },
    ),
    "other shapes": (
        BOXES,
        {
            f"{BACKBONE}.expand_ratio": 0.75,
            f"{BACKBONE}.channel_attention": False,
            f"{BACKBONE}.spp_kernel_sizes": (7, 3),
            f"{NECK}.expand_ratio": 0.25,
            f"{NECK}.upsample_cfg": {"scale_factor": 2, "mode": "bilinear"},
            f"{HEAD}.feat_channels": 24,
            f"{HEAD}.stacked_convs": 3,
            f"{HEAD}.pred_kernel_size": 3,
            f"{HEAD}.share_conv": False,
            f"{HEAD}.bbox_coder.clip_border": False,
            f"{TEST}.nms_pre": 15,
        },
    ),
    "depthwise": (
        BOXES,
        {f"{part}.use_depthwise": True for part in PARTS} | {f"{HEAD}.share_conv": False},
    ),
    "P6": (
        BOXES,
        {
            f"{BACKBONE}.arch": "P6",
            f"{BACKBONE}.out_indices": (2, 3, 4, 5),
            f"{HEAD}.anchor_generator.strides": (8, 16, 32, 64),
        },
    ),
    "soft NMS": (BOXES, {f"{TEST}.nms": {"type": "soft_nms"}, f"{TEST}.score_thr": 0.1}),
    "a coloured pad, then padding": (
        BOXES,
        {
            PAD: {"type": "Pad", "size": (200, 150), "pad_val": {"img": (10, 120, 250)}},
            "model.data_preprocessor.pad_size_divisor": 32,
            "model.data_preprocessor.bgr_to_rgb": True,
        },
    ),
    "masks": (MASKS, {}),
    "masks, by upstream's defaults": (
        MASKS,
        {f"{part}.norm_cfg": ABSENT for part in PARTS}
        | {f"{HEAD}.anchor_generator.offset": ABSENT, f"{RESIZE}.scale": (250, 190)}
        | {PAD: {"type": "Pad", "size_divisor": 32, "pad_val": 114}},
    ),
    "masks from other networks": (
        MASKS,
        {
            f"{HEAD}.num_prototypes": 5,
            f"{HEAD}.dyconv_channels": 6,
            f"{HEAD}.num_dyconvs": 4,
            f"{HEAD}.feat_channels": 24,
            f"{HEAD}.share_conv": False,
            f"{HEAD}.with_objectness": True,
            f"{HEAD}.norm_cfg": {"type": "GN", "num_groups": 3},
            f"{TEST}.mask_thr_binary": 0.4,
            f"{TEST}.nms": {"type": "soft_nms", "method": "gaussian"},
            f"{RESIZE}.scale": (150, 150),
            PAD: {"type": "Pad", "pad_to_square": True, "size_divisor": 32},
        },
    ),
    "masks at a stride of 4": (
        MASKS,
        {
            f"{BACKBONE}.out_indices": (1, 2, 3, 4),
            f"{HEAD}.anchor_generator.strides": (4, 8, 16, 32),
            f"{HEAD}.pred_kernel_size": 3,
            f"{PAD}.size": (224, 192),
        },
    ),
}


def trained(folder, case, changes=()):
    config = case_config(case, SMALL | dict(changes))
    plain = PlainRTMDet(config, PHOTOS["landscape.jpg"])
    content = {"meta": {"cfg": as_python(config)}, "state_dict": dict(plain.tensors)}
    return plain, save(content, folder / "epoch_1.pth")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_fine_tune_agrees_with_the_plain_network(variant, tmp_path):
    plain, path = trained(tmp_path, *VARIANTS[variant])
    model = objdet.load(path, **ON_CPU)
    photos = [PHOTOS["landscape.jpg"], objdet.read_image(PHOTOS["portrait.jpg"])[:, :333]]
    assert_finds(model, [(photo, plain.detections(photo)) for photo in photos])


@pytest.mark.parametrize("name", [e.name for e in objdet.list_models() if "rtmdet" in e.name])
def test_the_zoo_has_the_published_settings(name):
    assert from_python(published_rtmdet(name)) == zoo_spec(name)


def test_image_size_scales_the_border_too(tmp_path):
    _, path = trained(tmp_path, MASKS)
    config = case_config(MASKS, SMALL | {f"{RESIZE}.scale": (256, 256), f"{PAD}.size": (256, 256)})
    assert resolve(path, image_size=256).spec == resolve(path, config=config).spec
    rows = {what: value for what, value, _ in describe(path, image_size=256)}
    assert rows["architecture"].startswith("RTMDet-Ins on CSPNeXt")
    assert rows["input size"].endswith("filled up to 256 x 256 with RGB 114, 114, 114")


def test_sides_that_upstream_cannot_join_still_run(tmp_path):
    model = objdet.load(trained(tmp_path, MASKS)[1], image_size=203, **ON_CPU)
    assert any(mask.area for mask in model.predict(PHOTOS["landscape.jpg"]).masks)


def test_a_file_from_training_runs_on_its_averaged_weights(tmp_path):
    _, path = trained(tmp_path, BOXES)
    content = torch.load(path)
    raw = {f"module.{key}": -tensor for key, tensor in content["state_dict"].items()}
    content |= {"ema_state_dict": {"steps": torch.tensor(9), **raw}}
    content["message_hub"] = {"log_scalars": {"loss": argparse.Namespace(count=1)}}
    content["state_dict"] |= {
        f"data_preprocessor.{n}": torch.ones(3, 1, 1) for n in ("mean", "std")
    }
    models = (objdet.load(file, **ON_CPU) for file in (path, save(content, tmp_path / "ema.pth")))
    assert_same(*([model.predict(PHOTOS["landscape.jpg"])] for model in models))


def test_a_zoo_name_is_held_to_the_files_own_config(resolve_tensors):
    meta = {"cfg": as_python(case_config(BOXES, {f"{HEAD}.exp_on_reg": True}))}
    with pytest.raises(CheckpointError, match="distances is 'exp', not 'plain'"):
        resolve_tensors(hollow(BOXES), extras={"meta": meta}, zoo=BOXES)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (f"{BACKBONE}.type", "CSPDarknet"),
        (f"{BACKBONE}.arch_ovewrite", [[64, 128, 3, True, False]]),
        (f"{BACKBONE}.out_indices", (1, 3, 4)),
        (f"{BACKBONE}.spp_kernel_sizes", (4, 8)),
        (f"{BACKBONE}.deepen_factor", 1e9),
        (f"{BACKBONE}.act_cfg.type", "PReLU"),
        (f"{NECK}.type", "YOLOXPAFPN"),
        (f"{NECK}.norm_cfg", None),
        (f"{NECK}.norm_cfg.type", "IN"),
        (f"{NECK}.upsample_cfg.align_corners", True),
        (f"{NECK}.conv_cfg", {"type": "ConvWS"}),
        (f"{HEAD}.type", "RTMDetHead"),
        (f"{HEAD}.pred_kernel_size", 5),
        (f"{HEAD}.num_dyconvs", 1),
        (f"{HEAD}.use_depthwise", True),
        (f"{HEAD}.anchor_generator.strides", (8, 16)),
        (f"{HEAD}.novelty", 1),
        (f"{TEST}.min_bbox_size", 4),
        (f"{TEST}.mask_thr_binary", 1),
        (f"{PAD}.padding_mode", "reflect"),
        (f"{PAD}.size_divisor", 32),
        (f"{PAD}.size", (10**6, 10**6)),
        (f"{PAD}.pad_val.img", (114, 114, 300)),
    ],
)
def test_other_settings_are_refused_by_name(key, value):
    assert_refused(case_config(MASKS, {key: value}), key)
