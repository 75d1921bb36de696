"""The model families: short forwards over `objdet.nn` and `objdet.ops`."""

from objdet.models.base import Network
from objdet.models.detr import Detr
from objdet.models.rcnn import RCNN
from objdet.models.retinanet import RetinaNet
from objdet.models.ssd import SSD
from objdet.models.transformers import Transformers
from objdet.models.yolact import Yolact
from objdet.models.yolov2 import YoloV2
from objdet.specs import ModelSpec

_FAMILIES: dict[str, type[Network]] = {
    "detr": Detr,
    "rcnn": RCNN,
    "retinanet": RetinaNet,
    "ssd": SSD,
    "transformers": Transformers,
    "yolact": Yolact,
    "yolov2": YoloV2,
}


def build_network(spec: ModelSpec) -> Network:
    """The architecture alone: its tensors have shapes but no data until they are loaded."""
    return _FAMILIES[spec.network.family](spec)
