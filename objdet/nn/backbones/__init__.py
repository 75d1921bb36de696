"""Backbones. To add one, write its module and its spec, and list it here."""

from collections.abc import Callable
from typing import Any

from objdet import specs
from objdet.nn.backbones.base import Backbone
from objdet.nn.backbones.cspnext import CspNext
from objdet.nn.backbones.darknet import Darknet19, Darknet53
from objdet.nn.backbones.resnet import ResNet
from objdet.nn.backbones.swin import Swin
from objdet.nn.backbones.vgg import SsdVgg

_BUILDERS: dict[type[specs.Backbone], Callable[[Any, int], Backbone]] = {
    specs.CspNext: CspNext,
    specs.Darknet19: Darknet19,
    specs.Darknet53: Darknet53,
    specs.ResNet: ResNet,
    specs.SsdVgg: SsdVgg,
    specs.Swin: Swin,
}


def build_backbone(spec: specs.Backbone, first_stage: int = 0) -> Backbone:
    """One that returns its maps from number `first_stage` on, the finest being 0."""
    return _BUILDERS[type(spec)](spec, first_stage)
