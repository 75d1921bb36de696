"""Frozen descriptions of architectures and of pre- and post-processing.

Whatever differs between the original frameworks is data here. Saved models store these fields by
name, so renaming one needs a migration.
"""

from objdet.specs.backbones import Backbone, CspNext, Darknet19, Darknet53, ResNet, SsdVgg, Swin
from objdet.specs.base import Fraction, Spec
from objdet.specs.family import Family, MaskLayout
from objdet.specs.layers import Norm, Unit
from objdet.specs.model import ModelSpec, SoftNms, Thresholds
from objdet.specs.one_stage import SSD, RetinaNet, Yolact, YoloV2
from objdet.specs.parts import FPN, Anchors, BoxCoder
from objdet.specs.preprocess import Border, Fit, Letterbox, Preprocess, Stretch, Within
from objdet.specs.queries import Detr, Transformers
from objdet.specs.rcnn import RCNN, RPN, BoxHead, Cascade, CascadeStage, MaskHead, Pooler
from objdet.specs.rtmdet import PAFPN, DynamicMasks, RTMDet, RTMDetHead
from objdet.specs.yolo import Yolo

__all__ = [
    "FPN",
    "PAFPN",
    "RCNN",
    "RPN",
    "SSD",
    "Anchors",
    "Backbone",
    "Border",
    "BoxCoder",
    "BoxHead",
    "Cascade",
    "CascadeStage",
    "CspNext",
    "Darknet19",
    "Darknet53",
    "Detr",
    "DynamicMasks",
    "Family",
    "Fit",
    "Fraction",
    "Letterbox",
    "MaskHead",
    "MaskLayout",
    "ModelSpec",
    "Norm",
    "Pooler",
    "Preprocess",
    "RTMDet",
    "RTMDetHead",
    "ResNet",
    "RetinaNet",
    "SoftNms",
    "Spec",
    "SsdVgg",
    "Stretch",
    "Swin",
    "Thresholds",
    "Transformers",
    "Unit",
    "Within",
    "Yolact",
    "Yolo",
    "YoloV2",
]
