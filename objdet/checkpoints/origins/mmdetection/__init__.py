"""MMDetection 2.x and 3.x, whose files carry their config and class names in `meta`."""

from objdet.checkpoints.origin import Origin
from objdet.checkpoints.origins.mmdetection.keys import keys_of
from objdet.checkpoints.origins.mmdetection.reader import read, read_as_zoo_model

ORIGIN = Origin(
    name="MMDetection",
    signature=r"(bbox_head|roi_head|rpn_head|neck|panoptic_head)\.",
    refusals={
        r"(roi_head\.)?(semantic_head|mask_head\.\d\.conv_res)": "a Hybrid Task Cascade",
        r"bbox_head\.head_module\.": "an MMYOLO model, on parts",
        r"backbone\.layers\.\d\.blocks\.": "a Swin in Microsoft's layout, with heads",
        r"(roi_head\.)?shared_head": "a C4 R-CNN, with no FPN",
        r"roi_head\.mask_iou_head": "a Mask Scoring R-CNN",
        r"roi_head\.point_head": "a PointRend model",
    },
    read=read,
    read_as_zoo_model=read_as_zoo_model,
    keys=keys_of,
)
