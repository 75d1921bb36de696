"""Run an exported model with only ONNX Runtime, NumPy and Pillow.

objdet export detr_resnet50 detr.onnx
python examples/onnx_without_torch.py detr.onnx [PHOTO]
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
try:
    import onnxruntime
except ImportError:
    sys.exit("This example needs the 'onnx' extra: pip install \".[onnx]\"")

COFFEE = Path(__file__).with_name("coffee.jpg")


def input_size(rule, width, height):
    """Within a pixel of the original framework's own rounding."""
    if rule is None:
        return width, height
    if rule["kind"] == "stretch":
        return rule["width"], rule["height"]
    if rule["kind"] == "letterbox":
        scale = min(rule["width"] / width, rule["height"] / height)
    else:
        scale = min(rule["shorter"] / min(width, height), rule["longer"] / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def main(model, photo=COFFEE):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    labels, resize = json.loads(metadata["labels"]), json.loads(metadata["resize"])

    image = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    size = input_size(resize["size"], *image.size)
    scale = np.divide(image.size, size)
    if resize["filter"] in ("pillow", "torch"):
        resized = image.resize(size, Image.Resampling.BILINEAR)
    else:  # Unlike resize, transform does not antialias.
        matrix = (scale[0], 0, 0, 0, scale[1], 0)
        resized = image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)

    found = session.run(["boxes", "scores", "classes"], {"image": np.asarray(resized)})
    for box, score, class_id in zip(*found, strict=True):
        print(labels[class_id], f"{score:.2f}", (box * np.tile(scale, 2)).round().tolist())


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
