"""Each family's loss, with its original's arithmetic."""

from collections.abc import Callable
from typing import Any

from objdet import specs
from objdet.errors import ObjdetError
from objdet.models.base import Network
from objdet.training.losses.base import Loss, Optimiser, Target, Terms
from objdet.training.losses.detr import DetrLoss

__all__ = ["Loss", "Optimiser", "Target", "Terms", "build_loss", "check_trainable"]

_LOSSES: dict[type[specs.Family], Callable[[Any, specs.ModelSpec], Loss]] = {
    specs.Detr: DetrLoss,
}


def check_trainable(spec: specs.ModelSpec) -> None:
    if type(spec.network) not in _LOSSES:
        raise ObjdetError(
            f"{spec.network.name} cannot be trained; objdet trains DETR, RF-DETR, D-FINE, "
            "RT-DETRv2, Faster and Mask R-CNN, RetinaNet, SSD, YOLACT, YOLACT++ and YOLOv2"
        )


def build_loss(network: Network, spec: specs.ModelSpec) -> Loss:
    """The loss for `network`, which was built from `spec`."""
    check_trainable(spec)
    return _LOSSES[type(spec.network)](network, spec)
