"""The frameworks whose checkpoints objdet runs. To add one, write its module and list it here."""

from objdet.checkpoints.origin import Origin
from objdet.checkpoints.origins import (
    detectron2,
    mmdetection,
    rtodlab,
    torchvision,
    transformers,
    ultralytics,
    yolact,
)

# By their names in the manifest. A file is from the first whose signature it has, so the narrower
# signatures come first: RT-ODLab's files have a `neck` too, which is MMDetection's mark.
ORIGINS: dict[str, Origin] = {
    "yolact": yolact.ORIGIN,
    "rtodlab": rtodlab.ORIGIN,
    "detectron2": detectron2.ORIGIN,
    "torchvision": torchvision.ORIGIN,
    "mmdetection": mmdetection.ORIGIN,
    "transformers": transformers.ORIGIN,
    "ultralytics": ultralytics.ORIGIN,
}
