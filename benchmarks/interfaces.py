"""What one model costs through each way of calling it.

python -m benchmarks.interfaces [MODEL] [--weights FILE]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from PIL import Image

import objdet
from testkit.seeded_models import PHOTOS


def milliseconds(function, repeats=5):
    function()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return 1000 * median(times)


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="detr_resnet50")
    parser.add_argument("--weights")
    options = parser.parse_args()
    model = objdet.load(options.model, weights=options.weights)
    chosen = [
        "--model",
        options.model,
        *(["--weights", options.weights] if options.weights else []),
    ]
    with tempfile.TemporaryDirectory() as folder:
        small, large, huge = (Path(folder, f"{name}.jpg") for name in ("small", "large", "huge"))
        for path, size in [(small, (640, 480)), (large, (4000, 3000)), (huge, (10600, 7950))]:
            Image.open(PHOTOS["large.jpg"]).resize(size).save(path, quality=90)
        pixels = objdet.read_image(small)
        # What is timed, and how many images that is.
        calls = {
            "`python -c 'import objdet'`": (python("-c", "import objdet"), 1),
            "`objdet --help`": (python("-m", "objdet", "--help"), 1),
            "`objdet models`": (python("-m", "objdet", "models"), 1),
            "`python -c 'import torch'`": (python("-c", "import torch"), 1),
            "`objdet predict PHOTO`": (python("-m", "objdet", "predict", small, *chosen), 1),
            "`predict`, 640 x 480 array": (lambda: model.predict(pixels), 1),
            "`predict`, 640 x 480 JPEG": (lambda: model.predict(small), 1),
            "`predict`, 12-megapixel JPEG": (lambda: model.predict(large), 1),
            "Pillow's decoding of that": (lambda: Image.open(large).load(), 1),
            "`predict`, 84-megapixel JPEG": (lambda: model.predict(huge), 1),
            "Pillow's decoding of that ": (lambda: Image.open(huge).load(), 1),
            "`predict`, `min_score=0.01`": (lambda: model.predict(small, min_score=0.01), 1),
            "`predict_many`": (lambda: list(model.predict_many([small] * 4)), 4),
            "`predict_many`, `batch_size=4`": (
                lambda: list(model.predict_many([small] * 4, batch_size=4)),
                4,
            ),
        }
        print(f"{model}\n\n| Call | ms an image |\n|---|--:|")
        for name, (function, images) in calls.items():
            print(f"| {name.strip()} | {milliseconds(function, 3) / images:.0f} |", flush=True)


if __name__ == "__main__":
    main()
