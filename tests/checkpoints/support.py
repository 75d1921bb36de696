"""What several of the checkpoint tests ask of a reader or of a loaded model."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from objdet import CheckpointError
from objdet.checkpoints.agreement import require_agreement
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origins import ORIGINS, mmdetection
from objdet.checkpoints.recipe import Hints, Recipe, Sources, zoo_recipe, zoo_spec
from objdet.zoo.manifest import find_model
from testkit.parity import assert_faithful
from testkit.reference.agreement import Agreement
from testkit.reference.seeded import seeded_state_dict
from testkit.seeded_models import PHOTOS, recording
from tests.checkpoints.checkpoint_files import (
    CASES,
    as_python,
    layout,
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


def from_python(config, tensors=None):
    text = config if isinstance(config, str) else as_python(config)
    checkpoint = Checkpoint(Path("epoch_1.pth"), tensors or {}, {"meta": {"cfg": text}})
    return mmdetection.read(checkpoint, Hints()).spec


def assert_refused(config, key):
    """For an MMDetection config, with the dotted path of the setting at fault."""
    with pytest.raises(CheckpointError, match="is not supported") as caught:
        from_python(config)
    assert str(caught.value).replace("[", ".").replace("]", "").startswith(f"{key} = ")


STOCK_DETECTRON2 = {
    "INPUT.MIN_SIZE_TEST": 800,
    "INPUT.MAX_SIZE_TEST": 1333,
    "MODEL.MASK_ON": True,
    "MODEL.ROI_HEADS.NUM_CLASSES": 80,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [0.5, 1, 2],
}


def as_zoo_model(name, checkpoint):
    entry = find_model(name)
    return ORIGINS[entry.origin].read_as_zoo_model(checkpoint, Hints(), zoo_recipe(entry))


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
RESIZE = "test_dataloader.dataset.pipeline.1"
ON_CPU = {"device": "cpu", "precision": "fp32", "backend": "torch"}
PHOTO = "landscape.jpg"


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


def assert_finds(model, photos_and_rows):
    """Every one of a plain network's detections above 0.3, and no other."""
    pairs = [
        ([row for row in rows if row["score"] > 0.3], model.predict(photo, min_score=0.3))
        for photo, rows in photos_and_rows
    ]
    agreement = assert_faithful(pairs, 0.3)
    assert agreement.matched == agreement.due >= 8, agreement
    assert max(agreement.box_errors) < 0.05
    assert min(agreement.mask_ious, default=1) > 0.99


def assert_as_recorded(model, case, photos=(PHOTO,)):
    for photo in photos:
        assert_agrees(model, recording(case)["photos"][photo]["detections"], photo)


def with_idle_offsets(tensors, block, offsets, groups):
    """Make a block's 3x3 modulated and deformable: no shift, and every tap at half of twice."""
    weight = tensors[f"{block}.conv2.weight"]
    tensors[f"{block}.conv2.weight"] = 2 * weight
    tensors[f"{block}.{offsets}.weight"] = torch.zeros(27 * groups, len(weight), 3, 3)
    tensors[f"{block}.{offsets}.bias"] = torch.zeros(27 * groups)


@cache
def hollow(case):
    return {key: torch.ones(()).expand(entry["shape"]) for key, entry in layout(case).items()}
