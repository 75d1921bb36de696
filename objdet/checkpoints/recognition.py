"""Telling a checkpoint's origin from its keys, or naming what it is instead."""

import re
from collections.abc import Iterable

from objdet.errors import CheckpointError
from objdet.specs import Origin

ORIGIN_NAMES: dict[Origin, str] = {
    "detectron2": "Detectron2",
    "mmdetection": "MMDetection",
    "rtodlab": "RT-ODLab",
    "torchvision": "torchvision",
    "transformers": "transformers",
    "yolact": "YOLACT",
}

MMDETECTION_1 = "it is from MMDetection 1.x, whose box conventions objdet does not run"

# Patterns for the start of a key. In each table, the first that any key matches decides.
_ORIGINS: dict[Origin, str] = {
    "yolact": r"prediction_layers\.0\.|proto_net\.",
    "rtodlab": r"backbone\.conv_1\.0\.convs\.|obj_preds?\.",
    "detectron2": r"backbone\.(bottom_up|stem\.conv1\.norm|res2)|proposal_generator\.",
    "torchvision": r"backbone\.body\.|rpn\.head\.|head\.classification_head\.",
    "mmdetection": r"(bbox_head|roi_head|rpn_head|neck|panoptic_head)\.",
    "transformers": r"class_labels_classifier\.|model\.(encoder|decoder)\.",
}
_OTHER_FILES = {
    r"conv1_w$|res2_0_branch": "a Caffe2 (Detectron 1) file",
    r"(model\.)?\d+\.(cv\d|conv|m)\.": "an Ultralytics YOLO model",
    r"transformer\.(en|de)coder\.": "a DETR in its original repository's layout",
    r"(fc|classifier(\.\d+)?|head(\.fc)?)\.weight$|stem\.|layer1\.": "an image classifier or a "
    "bare backbone, with no detection head",
}
_OTHER_NETWORKS: dict[Origin, dict[str, str]] = {
    "detectron2": {
        r"roi_heads\.box_predictor\.\d": "a Cascade R-CNN",
        r"roi_heads\.keypoint_head": "a Keypoint R-CNN (KEYPOINT_ON)",
        r"sem_seg_head": "a panoptic or semantic segmentation model",
        r"roi_heads\.res5": "a C4 R-CNN (Res5ROIHeads), with no FPN",
        r"backbone\.res5": "a DC5 (dilated C5) R-CNN, with no FPN",
        r"roi_heads\.mask_head\.(point|coarse)_head": "a PointRend model",
        r"roi_heads\.densepose": "a DensePose model",
        r"head\.ctrness|proposal_generator\.fcos_head": "an FCOS model",
    },
    "mmdetection": {
        r"(roi_head\.)?bbox_head\.\d": "a Cascade R-CNN or Hybrid Task Cascade",
        r"(roi_head\.)?shared_head": "a C4 R-CNN, with no FPN",
        r"roi_head\.mask_iou_head": "a Mask Scoring R-CNN",
        r"roi_head\.point_head": "a PointRend model",
    },
    "torchvision": {
        r"roi_heads\.keypoint": "a Keypoint R-CNN",
        r"head\.regression_head\.bbox_ctrness": "an FCOS model",
        r"head\.classification_head\.module_list": "an SSD or SSDlite",
        r"head\.\w+_head\.conv\.0\.1\.weight": "a RetinaNet with GroupNorm in its heads "
        "(retinanet_resnet50_fpn_v2)",
        r"backbone\.(body\.)?\d+\.(block|conv)\.": "a detector on a MobileNet backbone",
    },
    "rtodlab": {r"obj_preds\.": "a YOLO other than YOLOv2"},
    "yolact": {
        r"backbone\.layers\.0\.0\.weight": "a YOLACT on a VGG backbone",
        r"prediction_layers\.1\.": "a YOLACT with a head per level (share_prediction_module)",
    },
}


def recognise(keys: Iterable[str]) -> Origin:
    """The origin of a state dict. A network that objdet lacks is refused by its name."""
    listing = "\n".join(keys)
    origin = next((name for name, pattern in _ORIGINS.items() if _has(listing, pattern)), None)
    if origin is None:
        if kind := _first_match(listing, _OTHER_FILES):
            raise CheckpointError(f"it is {kind}, which objdet does not run")
        raise CheckpointError(
            f"it is not a detector from {', '.join(ORIGIN_NAMES.values())}; "
            f"its first tensors are {listing[:300].splitlines()[:3]}"
        )
    if kind := _first_match(listing, _OTHER_NETWORKS.get(origin, {})):
        raise CheckpointError(
            f"it is {kind} from {ORIGIN_NAMES[origin]}, which objdet does not run"
        )
    if origin == "mmdetection" and _has(listing, "rpn_head") and _has(listing, "bbox_head"):
        raise CheckpointError(MMDETECTION_1)
    return origin


def _first_match(listing: str, kinds: dict[str, str]) -> str | None:
    return next((kind for pattern, kind in kinds.items() if _has(listing, pattern)), None)


def _has(listing: str, pattern: str) -> bool:
    return re.search(f"^(?:{pattern})", listing, re.MULTILINE) is not None
