"""Users' files for the checkpoint tests: the reference cases, at full size or shrunk."""

import json
from functools import cache

import torch

from testkit.reference.configs import case_config
from testkit.reference.seeded import seeded_state_dict
from testkit.seeded_models import REFERENCE

CASES = REFERENCE / "cases"
DETECTRON2 = "detectron2_custom_faster_rcnn"
MMDETECTION = "mmdetection_custom_faster_rcnn"

# What a config must say to fit the tensors of `narrow_tensors`.
NARROW_DETECTRON2 = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 4,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 64,
}
NARROW_MMDETECTION = {
    "model.backbone.base_channels": 4,
    "model.neck.out_channels": 16,
    "model.rpn_head.feat_channels": 16,
    "model.roi_head.bbox_head.fc_out_channels": 64,
}


def layout(case):
    return json.loads((CASES / case / "layout.json").read_text(encoding="utf-8"))


@cache
def narrow_tensors(case):
    """A case's tensors with a sixteenth of the channels."""
    tensors = {}
    for key, tensor in seeded_state_dict(CASES / case / "layout.json").items():
        part = tensor[tuple(slice(n // 16 if n % 64 == 0 else n) for n in tensor.shape)]
        tensors[key] = part.clone(memory_format=torch.contiguous_format)
    return tensors


def detectron2_config(changes=()):
    # JSON is YAML too, and far quicker to write.
    return json.dumps(case_config(DETECTRON2, changes))


def mmdetection_settings(changes=()):
    return case_config(MMDETECTION, changes)


def as_python(config):
    return "".join(f"{name} = {value!r}\n" for name, value in config.items())


def version_2(config, transforms, scale):
    """A 3.x config's model with a 2.x dataset."""
    model = {key: value for key, value in config["model"].items() if key != "data_preprocessor"}
    wrapper = {
        "type": "MultiScaleFlipAug",
        "img_scale": scale,
        "flip": False,
        "transforms": [
            *transforms,
            {"type": "ImageToTensor", "keys": ["img"]},
            {"type": "Collect", "keys": ["img"]},
        ],
    }
    return {
        "model": model,
        "img_norm_cfg": {"mean": [9, 9, 9], "std": [9, 9, 9], "to_rgb": True},
        "data": {"test": {"pipeline": [{"type": "LoadImageFromFile"}, wrapper]}},
    }


def custom_version_2():
    """The MMDetection custom case, as 2.x would have written it."""
    transforms = [
        {"type": "Resize", "keep_ratio": True},
        {"type": "RandomFlip"},
        {"type": "Normalize", "mean": [103.53, 116.28, 123.675], "std": [1] * 3, "to_rgb": False},
        {"type": "Pad", "size_divisor": 32},
    ]
    return version_2(mmdetection_settings(), transforms, (800, 512))


def save(content, path):
    torch.save(content, path)
    return path
