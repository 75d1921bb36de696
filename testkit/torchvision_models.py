"""torchvision's own detectors, seeded, and their answers in objdet's row format."""

import numpy as np
import torch
from pycocotools import mask as coco_mask
from torchvision.models import detection

import objdet
from testkit.reference import calibrate
from testkit.seeded_models import PHOTOS

BUILDERS = {
    "faster_rcnn_resnet50_torchvision": detection.fasterrcnn_resnet50_fpn,
    "mask_rcnn_resnet50_torchvision": detection.maskrcnn_resnet50_fpn,
    "mask_rcnn_resnet50_v2_torchvision": detection.maskrcnn_resnet50_fpn_v2,
    "retinanet_resnet50_torchvision": detection.retinanet_resnet50_fpn,
    "retinanet_resnet50_v2_torchvision": detection.retinanet_resnet50_fpn_v2,
}
_SPREADS = {"bbox_pred|bbox_reg": 0.3, "cls_score": 2.5, "mask_fcn_logits": 3.0}


def as_input(photo, device="cpu"):
    return torch.tensor(objdet.read_image(photo), device=device).permute(2, 0, 1) / 255


def seeded(name, **options):
    """The model, with weights that find a few dozen objects in a photo."""
    return with_seeded_weights(BUILDERS[name](weights=None, weights_backbone=None, **options))


def with_seeded_weights(model, first_label=1):
    model.eval()
    layout = calibrate.initial_layout(model)
    photo = as_input(PHOTOS["landscape.jpg"])
    calibrate.calibrate(model, layout, lambda: model([photo]), _SPREADS)
    with torch.no_grad():
        if isinstance(model, detection.RetinaNet):
            classifier = model.head.classification_head.cls_logits
            logits = []
            hook = classifier.register_forward_hook(lambda *call: logits.append(call[2].flatten()))
            model([photo])
            hook.remove()
            classifier.bias -= torch.cat(logits).topk(60).values[-1] + 0.85
            # Training never makes an output below the first label fire.
            classifier.bias.view(9, -1)[:, :first_label] = -20
    return model


@torch.inference_mode()
def detections(model, photo, min_score):
    (found,) = model([as_input(photo, next(model.parameters()).device)])
    return rows(found, min_score, first_label=0 if isinstance(model, detection.RetinaNet) else 1)


def rows(found, min_score, first_label=1):
    found = {key: values[found["scores"] > min_score] for key, values in found.items()}
    fields = (found[key].tolist() for key in ("labels", "scores", "boxes"))
    listed = [
        {"class_id": label - first_label, "score": score, "box": box}
        for label, score, box in zip(*fields, strict=True)
    ]
    if "masks" in found:
        masks = (found["masks"][:, 0] > 0.5).transpose(1, 2).contiguous().cpu().numpy()
        for row, rle in zip(listed, coco_mask.encode(masks.T.view(np.uint8)), strict=True):
            row["mask"] = rle
    return listed
