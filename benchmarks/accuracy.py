"""DETR's box AP under each precision and backend.

    python -m benchmarks.accuracy DATASET [ANNOTATIONS]

int8 is calibrated on every second image and scored on the others, then the other way round;
its AP is that of both halves together.
"""

import argparse
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import objdet
from objdet.datasets import read_dataset
from objdet.evaluation.evaluate import measure

SETTINGS = [("torch", "fp32"), ("torch", "auto"), ("openvino", "fp32"), ("openvino", "auto")]


def int8_ap(dataset):
    paths = [sample.path for sample in dataset.samples]
    results = [None] * len(paths)
    for half in (0, 1):
        with tempfile.TemporaryDirectory() as folder:
            for path in paths[1 - half :: 2]:
                shutil.copy(path, folder)
            model = objdet.load("detr_resnet50", precision="int8", calibration=folder)
        results[half::2] = model.for_evaluation().predict_many(paths[half::2])
    return measure(dataset, results, model.labels, has_masks=False).box.ap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("annotations", type=Path, nargs="?")
    options = parser.parse_args()
    if options.annotations:
        dataset = read_dataset(options.annotations, images=options.dataset)
    else:
        dataset = read_dataset(options.dataset)
    print("| Backend | Precision | Box AP |\n|---|---|--:|")
    for backend, precision in SETTINGS:
        model = objdet.load("detr_resnet50", device="cpu", backend=backend, precision=precision)
        found = objdet.evaluate(model, dataset, progress=False)
        print(f"| {backend} | {model.precision} | {found.box.ap:.2f} |", flush=True)
    with redirect_stdout(sys.stderr):
        ap = int8_ap(dataset)
    print(f"| openvino | int8 | {ap:.2f} |")


if __name__ == "__main__":
    main()
