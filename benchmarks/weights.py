"""Weights to time each zoo model with: the published ones for DETR, and seeded ones otherwise.

Seeded weights find a few dozen objects in a photo, more than trained ones usually do.
"""

import re
from pathlib import Path

import torch

from benchmarks import ultralytics_peer
from objdet.results import coco
from objdet.zoo.manifest import find_model
from testkit.reference.configs import published_rtmdet
from testkit.reference.seeded import seeded_state_dict
from testkit.seeded_models import PHOTOS, REFERENCE

# In one sample photo, for the families whose weights are made on it.
OBJECTS = 20
# On average: a COCO photo has seven objects, and a YOLO's training assigns ten cells to each.
FIRING_CELLS = 70


def weights_for(name, folder, photos=None, firing_cells=FIRING_CELLS):
    """A file or folder to pass as `weights=`, made once; None for the published weights."""
    if name == "detr_resnet50":
        return None
    if ultralytics_peer.is_yolo(name):
        path = Path(folder, f"{firing_cells}_cells", f"{name}.pt")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            ultralytics_peer.save_seeded(name, path, photos or list(PHOTOS.values()), firing_cells)
        return path
    entry = find_model(name)
    path = Path(folder, name if entry.spec is None else f"{name}.pth")
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    if entry.spec is None:
        from testkit.transformers_models import save_seeded

        save_seeded(TRANSFORMERS[name], path, PHOTOS["landscape.jpg"], coco.LABELS, OBJECTS)
    elif entry.origin == "torchvision":
        from testkit.torchvision_models import seeded

        torch.save(seeded(name).state_dict(), path)
    else:
        torch.save(_recorded_layout(name), path)
    return path


def _recorded_layout(name):
    def tensors(case):
        return seeded_state_dict(REFERENCE / "cases" / case / "layout.json")

    if name.startswith("rtmdet"):
        # It imports torchvision, whose 150 MB would count in the memory benchmark.
        from testkit.plain.rtmdet import PlainRTMDet

        return dict(PlainRTMDet(published_rtmdet(name), PHOTOS["landscape.jpg"], OBJECTS).tensors)
    if (REFERENCE / "cases" / name).exists():
        return tensors(name)
    # The other R-CNNs are their origin's recorded one, with more or wider blocks, or no masks.
    found = tensors(f"mask_rcnn_resnet50_{name.rpartition('_')[2]}")
    for block in range(6, 23) if "101" in name else ():
        for key in [key for key in found if ".res4.5." in key]:
            quiet = 0.1 if "conv3.norm.weight" in key or "conv3.norm.bias" in key else 1
            found[key.replace(".res4.5.", f".res4.{block}.")] = found[key] * quiet
    if "resnext" in name:
        found = {key: _as_resnext(key, tensor) for key, tensor in found.items()}
    return {key: value for key, value in found.items() if "mask" in name or "mask" not in key}


def _as_resnext(key, tensor):
    """A tensor of Detectron2's ResNet as one of its 32x8d ResNeXt, with four times the width."""
    if key.endswith("stem.conv1.weight"):
        return tensor * 57  # Its pixels are divided by about that.
    if re.search(r"res\d.*conv2\.weight", key):
        return tensor[:, : len(tensor) // 8].repeat(4, 1, 1, 1) * 8**0.5
    if re.search(r"res\d.*conv3\.weight", key):
        return torch.cat([tensor.roll(n, 0) for n in range(4)], dim=1) / 2
    return torch.cat([tensor] * 4) if re.search(r"res\d.*conv[12]\.", key) else tensor


def _square(side):
    return {"size": {"height": side, "width": side}}


def _rf_detr(side, layers, queries=300, masks=False, windows=2):
    backbone = {
        "model_type": "rf_detr_dinov2",
        "hidden_size": 384,
        "num_attention_heads": 6,
        "image_size": side,
        "patch_size": 12 if masks else 16,
        "num_windows": windows,
        "out_indices": [3, 6, 9, 12],
    }
    settings = {"backbone_config": backbone, "decoder_layers": layers, "num_queries": queries}
    task = "InstanceSegmentation" if masks else "ObjectDetection"
    return f"RfDetrFor{task}", settings, "RfDetr", _square(side)


def _wide_encoder():
    return {"encoder_hidden_dim": 384, "encoder_ffn_dim": 2048, "decoder_in_channels": [384] * 3}


def _rt_detr(depths, bottleneck, **settings):
    widths = [(256 if bottleneck else 64) << stage for stage in range(4)]
    backbone = {
        "model_type": "rt_detr_resnet",
        "depths": depths,
        "hidden_sizes": widths,
        "layer_type": "bottleneck" if bottleneck else "basic",
        "out_indices": [2, 3, 4],
    }
    settings |= {"backbone_config": backbone, "encoder_in_channels": widths[1:]}
    return "RTDetrV2ForObjectDetection", settings, "RTDetr", _square(640)


def _dfine(stem, middle, widths, blocks, layers, levels=3, **settings):
    backbone = {
        "model_type": "hgnet_v2",
        "stem_channels": [3, *stem],
        "stage_in_channels": [stem[1], *widths[:3]],
        "stage_mid_channels": [middle << stage for stage in range(4)],
        "stage_out_channels": widths,
        "hidden_sizes": widths,
        "stage_num_blocks": blocks,
        "stage_numb_of_layers": [layers] * 4,
        "use_learnable_affine_block": layers < 6,
        "out_indices": [2, 3, 4][-levels:],
    }
    shared = {"backbone_config": backbone, "encoder_in_channels": widths[-levels:]}
    settings = {**shared, "decoder_n_points": [3, 6, 3], **settings}
    return "DFineForObjectDetection", settings, "RTDetr", _square(640)


_B0 = (16, 16), 16, [64, 256, 512, 1024], [1, 1, 2, 1], 3
_WIDE = [128, 512, 1024, 2048]

# The published architectures, as testkit.transformers_models takes them.
TRANSFORMERS = {
    "rf_detr_nano": _rf_detr(384, 2),
    "rf_detr_small": _rf_detr(512, 3),
    "rf_detr_medium": _rf_detr(576, 4),
    "rf_detr_large": _rf_detr(704, 4),
    "rf_detr_seg_nano": _rf_detr(312, 4, 100, masks=True, windows=1),
    "rf_detr_seg_small": _rf_detr(384, 4, 100, masks=True),
    "rf_detr_seg_medium": _rf_detr(432, 5, 200, masks=True),
    "rf_detr_seg_large": _rf_detr(504, 5, 200, masks=True),
    "rf_detr_seg_xlarge": _rf_detr(624, 6, masks=True),
    "rf_detr_seg_xxlarge": _rf_detr(768, 6, masks=True),
    "dfine_nano": _dfine(
        *_B0,
        levels=2,
        feat_strides=[16, 32],
        encode_proj_layers=[1],
        encoder_hidden_dim=128,
        encoder_ffn_dim=512,
        hidden_expansion=0.34,
        depth_mult=0.5,
        d_model=128,
        decoder_in_channels=[128, 128],
        decoder_ffn_dim=512,
        num_feature_levels=2,
        decoder_n_points=[6, 6],
        decoder_layers=3,
    ),
    "dfine_small": _dfine(*_B0, depth_mult=0.34, hidden_expansion=0.5, decoder_layers=3),
    "dfine_medium": _dfine(
        (24, 32), 32, [96, 384, 768, 1536], [1, 1, 3, 1], 4, depth_mult=0.67, decoder_layers=4
    ),
    "dfine_large": _dfine((32, 48), 48, _WIDE, [1, 1, 3, 1], 6),
    "dfine_xlarge": _dfine((32, 64), 64, _WIDE, [1, 2, 5, 2], 6, **_wide_encoder()),
    "rt_detr_v2_resnet18": _rt_detr([2, 2, 2, 2], False, hidden_expansion=0.5, decoder_layers=3),
    "rt_detr_v2_resnet34": _rt_detr([3, 4, 6, 3], False, hidden_expansion=0.5, decoder_layers=4),
    "rt_detr_v2_resnet50": _rt_detr([3, 4, 6, 3], True),
    "rt_detr_v2_resnet101": _rt_detr([3, 4, 23, 3], True, **_wide_encoder()),
}
