"""Results built from known shapes, for tests that need no model."""

import numpy as np

from objdet import Mask, Result
from objdet.results import coco


def made_result(boxes, class_ids=None, *, size=(200, 120), masks=True, **fields):
    """Detections by falling score, whose masks fill their boxes."""
    width, height = size
    full = np.ones((64, 64), np.float32)
    return Result(
        boxes,
        np.linspace(0.987654, 0.4, len(boxes)),
        [0] * len(boxes) if class_ids is None else class_ids,
        width=width,
        height=height,
        masks=[Mask.from_grid(full, b, width=width, height=height) for b in boxes]
        if masks
        else None,
        **{"labels": coco.LABELS} | fields,
    )
