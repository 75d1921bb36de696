"""DETR's box AP under each precision and backend.

    python -m benchmarks.accuracy IMAGES ANNOTATIONS

int8 is calibrated on every second image and scored on the others, then the other way round.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import objdet

SETTINGS = [("torch", "fp32"), ("torch", "auto"), ("openvino", "fp32"), ("openvino", "auto")]


def report(model, images, annotations):
    found = objdet.evaluate(model, images, annotations, progress=False)
    print(
        f"| {model.backend} | {model.precision} | {found.images} | {found.box.ap:.2f} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("annotations", type=Path)
    options = parser.parse_args()
    print("| Backend | Precision | Images | Box AP |\n|---|---|--:|--:|")
    for backend, precision in SETTINGS:
        model = objdet.load("detr_resnet50", device="cpu", backend=backend, precision=precision)
        report(model, options.images, options.annotations)

    dataset = json.loads(options.annotations.read_bytes())
    exact = objdet.load("detr_resnet50", device="cpu", precision="fp32")
    for half in (0, 1):
        scored = dataset["images"][half::2]
        ids = {image["id"] for image in scored}
        annotations = [found for found in dataset["annotations"] if found["image_id"] in ids]
        with tempfile.TemporaryDirectory() as folder:
            for image in dataset["images"][1 - half :: 2]:
                shutil.copy(options.images / image["file_name"], folder)
            subset = Path(folder, "scored.json")
            subset.write_text(json.dumps(dataset | {"images": scored, "annotations": annotations}))
            for model in (
                exact,
                objdet.load("detr_resnet50", precision="int8", calibration=folder),
            ):
                report(model, options.images, subset)


if __name__ == "__main__":
    main()
