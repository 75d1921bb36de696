"""Detectron2, whose files need the config that they were trained with."""

from objdet.checkpoints.origin import Origin
from objdet.checkpoints.origins.detectron2.keys import keys_of
from objdet.checkpoints.origins.detectron2.reader import read, read_as_zoo_model

ORIGIN = Origin(
    name="Detectron2",
    signature=r"backbone\.(bottom_up|stem\.conv1\.norm|res2)|proposal_generator\.",
    refusals={
        r"roi_heads\.keypoint_head": "a Keypoint R-CNN (KEYPOINT_ON)",
        r"sem_seg_head": "a panoptic or semantic segmentation model",
        r"roi_heads\.res5": "a C4 R-CNN (Res5ROIHeads), with no FPN",
        r"backbone\.res5": "a DC5 (dilated C5) R-CNN, with no FPN",
        r"roi_heads\.mask_head\.(point|coarse)_head": "a PointRend model",
        r"roi_heads\.densepose": "a DensePose model",
        r"head\.ctrness|proposal_generator\.fcos_head": "an FCOS model",
    },
    read=read,
    read_as_zoo_model=read_as_zoo_model,
    keys=keys_of,
)
