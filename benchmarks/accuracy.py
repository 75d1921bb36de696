"""DETR's box AP under each precision and backend.

    python -m benchmarks.accuracy IMAGES ANNOTATIONS

int8 is calibrated on every second image and scored on the others, then the other way round;
its AP is that of both halves together.
"""

import argparse
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import objdet

SETTINGS = [("torch", "fp32"), ("torch", "auto"), ("openvino", "fp32"), ("openvino", "auto")]


def int8_ap(images, annotations):
    truth = COCO(annotations)
    listed, entries = truth.dataset["images"], []
    for half in (0, 1):
        with tempfile.TemporaryDirectory() as folder:
            for image in listed[1 - half :: 2]:
                shutil.copy(images / image["file_name"], folder)
            model = objdet.load("detr_resnet50", precision="int8", calibration=folder)
        for image in listed[half::2]:
            result = model.for_evaluation().predict(images / image["file_name"])
            entries += result.to_coco(image["id"])
    evaluation = COCOeval(truth, truth.loadRes(entries), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("annotations", type=Path)
    options = parser.parse_args()
    print("| Backend | Precision | Box AP |\n|---|---|--:|")
    for backend, precision in SETTINGS:
        model = objdet.load("detr_resnet50", device="cpu", backend=backend, precision=precision)
        found = objdet.evaluate(model, options.images, options.annotations, progress=False)
        print(f"| {backend} | {model.precision} | {found.box.ap:.2f} |", flush=True)
    with redirect_stdout(sys.stderr):
        ap = int8_ap(options.images, options.annotations)
    print(f"| openvino | int8 | {ap:.2f} |")


if __name__ == "__main__":
    main()
