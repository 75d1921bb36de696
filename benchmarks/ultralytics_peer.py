"""Ultralytics as a black box, offline: it makes seeded `best.pt` files, and runs them.

It is not a dependency of objdet, in any extra. Install it yourself, under its own licence.
"""

import os
import re
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from testkit.reference import calibrate


def is_yolo(name):
    return bool(re.match(r"yolo(v5\w+u|v8|11|26)", name))


def import_ultralytics(folder):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ["YOLO_CONFIG_DIR"] = str(folder)
    sys.modules.setdefault("openvino_telemetry", None)
    import ultralytics

    return ultralytics


def save_seeded(name, path, photos, firing_cells):
    """A finished run's file for a name such as yolo26s-seg, tuned to fire on `photos`."""
    ultralytics = import_ultralytics(Path(path).parent)
    model = ultralytics.YOLO(f"{name}.yaml").model.eval()
    photos = [
        Image.open(photo).convert("RGB").resize((640, 480))
        for photo in photos[:: max(1, len(photos) // 24)]
    ]
    images = torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 255
    layout = calibrate.initial_layout(model)
    for key, tensor in model.state_dict().items():
        if ".dfl." in key:
            layout[key] = {"shape": list(tensor.shape), "values": tensor.flatten().tolist()}
    calibrate.calibrate(model, layout, lambda: model(images))
    _make_objects(model, images, firing_cells)
    entries = {"model": model.half(), "train_args": {"imgsz": 640}, "epoch": -1}
    torch.save(entries | {"version": ultralytics.__version__}, path)


@torch.no_grad()
def _make_objects(model, images, firing_cells):
    """Shift the last biases until a few cells fire, with boxes some eight cells wide."""
    head, best = model.model[-1], []
    hooks = [
        branch.register_forward_hook(lambda _, __, out: best.append(out.amax(1).flatten(1)))
        for branch in head.cv3
    ]
    model(images)
    for hook in hooks:
        hook.remove()
    threshold = torch.cat(best, 1).flatten().topk(firing_cells * len(images)).values[-1]
    for classes, boxes in zip(head.cv3, head.cv2, strict=True):
        classes[-1].bias += torch.tensor(0.25).logit() - threshold
        bins = len(boxes[-1].bias) // 4
        boxes[-1].bias += 4 if bins == 1 else -0.5 * (torch.arange(bins) - 4).abs().repeat(4)


def peer(weights, device, exported):
    """Its `predict` on the file or, if `exported`, on its own OpenVINO export of the file."""
    ultralytics, weights = import_ultralytics(Path(weights).parent), Path(weights)
    model = ultralytics.YOLO(weights)
    if exported:
        folder = weights.with_name(f"{weights.stem}_openvino_model")
        if not folder.exists():
            model.export(format="openvino")
        model = ultralytics.YOLO(folder, task=model.task)
    threads = torch.get_num_threads()

    def run(photos):
        # Photo-sized masks, as objdet's are.
        results = model.predict(list(map(str, photos)), device=device, retina_masks=True)
        # It leaves a core idle, which is no fair comparison on two.
        torch.set_num_threads(threads)
        return [_rows(result) for result in results]

    return run


def _rows(result):
    rows = [
        {"box": box, "score": score, "class_id": int(class_id)}
        for *box, score, class_id in result.boxes.data.tolist()
    ]
    if result.masks is not None:
        columns_first = result.masks.data.byte().transpose(1, 2).contiguous().cpu().numpy()
        for row, rle in zip(rows, coco_mask.encode(columns_first.T), strict=True):
            row["mask"] = rle
    return rows
