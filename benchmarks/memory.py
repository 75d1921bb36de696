"""A model's peak memory over images of random shapes, from 200 to 1,100 pixels a side."""

import argparse
import tempfile
import time

import numpy as np

import objdet
from benchmarks.speed import peak_megabytes
from benchmarks.weights import weights_for
from testkit.seeded_models import PHOTOS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="detr_resnet50")
    parser.add_argument("--backend", choices=["torch", "openvino"], default="torch")
    parser.add_argument("--shapes", type=int, default=1000)
    parser.add_argument("--every", type=int, default=50, help="how many images make a row")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        weights = weights_for(arguments.model, folder)
        model = objdet.load(
            arguments.model, weights=weights, device="cpu", backend=arguments.backend
        )
    photo = np.tile(objdet.read_image(PHOTOS["landscape.jpg"]), (3, 2, 1))
    shapes = np.random.default_rng(0).integers(200, 1101, (arguments.shapes, 2))
    print("| Images | Peak MB | CPU ms an image |\n|--:|--:|--:|")
    start = time.process_time()
    for count, (height, width) in enumerate(shapes, 1):
        model.predict(photo[:height, :width])
        if count % arguments.every == 0:
            milliseconds = (time.process_time() - start) / arguments.every * 1000
            print(f"| {count:,} | {peak_megabytes():,.0f} | {milliseconds:.0f} |", flush=True)
            start = time.process_time()


if __name__ == "__main__":
    main()
