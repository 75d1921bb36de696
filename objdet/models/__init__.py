"""The model families: short forwards over `objdet.nn` and `objdet.ops`.

To add one, write its module and its spec, and list it here.
"""

from collections.abc import Callable
from typing import Any

from objdet import specs
from objdet.models.base import Network
from objdet.models.detr import Detr
from objdet.models.rcnn import RCNN
from objdet.models.retinanet import RetinaNet
from objdet.models.rtmdet import RTMDet
from objdet.models.ssd import SSD
from objdet.models.transformers import Transformers
from objdet.models.yolact import Yolact
from objdet.models.yolo import Yolo
from objdet.models.yolov2 import YoloV2

_BUILDERS: dict[type[specs.Family], Callable[[Any, specs.ModelSpec], Network]] = {
    specs.Detr: Detr,
    specs.RCNN: RCNN,
    specs.RetinaNet: RetinaNet,
    specs.RTMDet: RTMDet,
    specs.SSD: SSD,
    specs.Transformers: Transformers,
    specs.Yolact: Yolact,
    specs.Yolo: Yolo,
    specs.YoloV2: YoloV2,
}


def build_network(model: specs.ModelSpec) -> Network:
    """The architecture alone: its tensors have shapes but no data until they are loaded."""
    model.network.check_input(model.preprocess)
    return _BUILDERS[type(model.network)](model.network, model)
