"""Each family's loss, with its original's arithmetic."""

import json
from collections.abc import Callable
from typing import Any

from objdet import specs
from objdet.errors import ObjdetError
from objdet.models.base import Network
from objdet.training.losses.base import Loss, Optimiser, Target, Terms
from objdet.training.losses.detr import DetrLoss
from objdet.training.losses.rcnn import RcnnLoss
from objdet.training.losses.retinanet import RetinaNetLoss
from objdet.training.losses.ssd import SsdLoss
from objdet.training.losses.transformers import MODEL_TYPES, TransformersLoss
from objdet.training.losses.yolact import YolactLoss
from objdet.training.losses.yolov2 import YoloV2Loss

__all__ = ["Loss", "Optimiser", "Target", "Terms", "build_loss", "check_trainable"]

_LOSSES: dict[type[specs.Family], Callable[[Any, specs.ModelSpec], Loss]] = {
    specs.Detr: DetrLoss,
    specs.RCNN: RcnnLoss,
    specs.RetinaNet: RetinaNetLoss,
    specs.SSD: SsdLoss,
    specs.Transformers: TransformersLoss,
    specs.Yolact: YolactLoss,
    specs.YoloV2: YoloV2Loss,
}


def check_trainable(spec: specs.ModelSpec) -> None:
    """Raise an `ObjdetError` that names the family, unless it has a loss."""
    family = spec.network
    if isinstance(getattr(family, "backbone", None), specs.Swin):
        raise ObjdetError(
            f"objdet cannot train {family.name} on a Swin backbone; it can on a ResNet"
        )
    if (
        type(family) not in _LOSSES
        or (isinstance(family, specs.RCNN) and family.cascade)
        or (
            isinstance(family, specs.Transformers)
            and json.loads(family.config).get("model_type") not in MODEL_TYPES
        )
    ):
        raise ObjdetError(
            f"objdet cannot train {family.name}; it trains DETR, RF-DETR, D-FINE, "
            "RT-DETRv2, Faster and Mask R-CNN, RetinaNet, SSD, YOLACT, YOLACT++ and YOLOv2"
        )


def build_loss(network: Network, spec: specs.ModelSpec) -> Loss:
    """The loss for `network`, which was built from `spec`."""
    check_trainable(spec)
    return _LOSSES[type(spec.network)](network, spec)
