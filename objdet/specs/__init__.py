"""Frozen descriptions of architectures and of pre- and post-processing.

Whatever differs between the original frameworks is data here. Saved models store these fields by
name, so renaming one needs a migration.
"""

from objdet.specs.backbones import Backbone, Darknet19, Darknet53, ResNet, SsdVgg
from objdet.specs.base import Fraction, Spec
from objdet.specs.family import Family, MaskLayout
from objdet.specs.model import ModelSpec, Thresholds
from objdet.specs.one_stage import SSD, RetinaNet, Yolact, YoloV2
from objdet.specs.parts import FPN, Anchors, BoxCoder
from objdet.specs.preprocess import Border, Fit, Letterbox, Preprocess, Stretch, Within
from objdet.specs.queries import Detr, Transformers
from objdet.specs.rcnn import RCNN, RPN, BoxHead, MaskHead, Pooler
from objdet.specs.yolo import Yolo

__all__ = [
    "FPN",
    "RCNN",
    "RPN",
    "SSD",
    "Anchors",
    "Backbone",
    "Border",
    "BoxCoder",
    "BoxHead",
    "Darknet19",
    "Darknet53",
    "Detr",
    "Family",
    "Fit",
    "Fraction",
    "Letterbox",
    "MaskHead",
    "MaskLayout",
    "ModelSpec",
    "Pooler",
    "Preprocess",
    "ResNet",
    "RetinaNet",
    "Spec",
    "SsdVgg",
    "Stretch",
    "Thresholds",
    "Transformers",
    "Within",
    "Yolact",
    "Yolo",
    "YoloV2",
]
