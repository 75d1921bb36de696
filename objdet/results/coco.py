"""COCO's 80 class names, its category ids, and its format for a detection."""

from collections.abc import Mapping, Sequence
from typing import Any

from objdet.results.masks import Mask
from objdet.results.polygons import Ring, for_labels

LABELS = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog",
    "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella",
    "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball", "kite",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange",
    "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant",
    "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard", "cell phone",
    "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip

_NEVER_ANNOTATED = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
CATEGORY_IDS = tuple(number for number in range(1, 91) if number not in _NEVER_ANNOTATED)


def category_ids(labels: Sequence[str]) -> Sequence[int]:
    """By class id: COCO's own ids for a COCO model, and otherwise a count from 1."""
    return CATEGORY_IDS if tuple(labels) == LABELS else range(1, len(labels) + 1)


def label_rings(detection: Mapping[str, Any]) -> list[Ring]:
    """The mask of a detection as a row holds it, as the polygons of a label file."""
    return for_labels(Mask.from_rle(detection["mask"]).to_polygons(), detection["box"])


def entry(
    detection: Mapping[str, Any], image_id: int | str, category_id: int, *, polygons: bool = False
) -> dict[str, Any]:
    """An entry of a COCO results file, from a detection as a row holds it."""
    x1, y1, x2, y2 = detection["box"]
    box = [x1, y1, round(x2 - x1, 4), round(y2 - y1, 4)]
    fields = {"image_id": image_id, "category_id": category_id, "bbox": box}
    if "mask" in detection and polygons:
        # COCO's polygons do not repeat their first point.
        fields["segmentation"] = [ring[:-1].ravel().tolist() for ring in label_rings(detection)]
    elif "mask" in detection:
        fields["segmentation"] = detection["mask"]
    # Evaluators rank by `score`, and a model that scores its masks is ranked by that.
    fields["score"] = detection.get("mask_score", detection["score"])
    if "mask_score" in detection:
        fields |= {"box_score": detection["score"], "mask_score": detection["mask_score"]}
    return fields
