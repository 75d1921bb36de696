"""Folder scoring: its rate, its memory, and how listing, resuming and outputs scale.

    python -m benchmarks.folders PHOTOS [--model detr_resnet50] [--only rate memory ...]

PHOTOS is a folder of ordinary photos. Only `rate` runs the named model; `memory` runs a small
seeded one, and the rest replay a fixed result, so that the network hides nothing.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import objdet
from objdet.files.listing import list_images
from objdet.results import coco
from objdet.scoring.sources import find_sources
from objdet.zoo.manifest import DEFAULT_MODEL
from testkit.scoring_support import StandIn, box_mask

RATE_IMAGES = 24


class Replay(StandIn):
    """The same seeded detections for every image, which is never opened."""

    def __init__(self, detections, *, masks):
        super().__init__(labels=coco.LABELS, has_masks=masks)
        rng = np.random.default_rng(0)
        corners = rng.uniform(0, 250, (detections, 2))
        boxes = np.hstack([corners, corners + rng.uniform(10, 200, (detections, 2))])
        self.result = objdet.Result(
            boxes,
            np.sort(rng.random(detections))[::-1],
            rng.integers(0, 80, detections),
            labels=coco.LABELS,
            width=640,
            height=480,
            masks=[box_mask(tuple(box), 640, 480) for box in boxes] if masks else None,
        )

    def predict(self, image):
        return self.result


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def measured(function, *arguments):
    seconds = timed(function, *arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{seconds:.1f}", f"{peak / (2**20 if sys.platform == 'darwin' else 2**10):.0f}"


def alone(function, *arguments):
    """Seconds and peak megabytes in a new process."""
    # Not "spawn": on Linux its children inherit this process's peak.
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(measured, function, *arguments).result()


def table(*rows):
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def names(folder, count, photos=None):
    """A tree of links to photos in turn, or else to an empty file for each thousand names."""
    targets = cycle(photos or [None])
    for number in range(count):
        path = f"{folder}/{number // 1000:04}/{number:012}.jpg"
        if number % 1000 == 0:
            (first := Path(path)).parent.mkdir(parents=True)
        if photos:
            Path(path).symlink_to(next(targets))
        elif number % 1000:
            os.link(first, path)
        else:
            first.touch()
    return folder


def rate(work, photos, model_name):
    model = objdet.load(model_name)
    folder = names(work / "photos", RATE_IMAGES, photos)
    arrays = [objdet.read_image(path) for path in list_images(folder)]

    def on_arrays():
        return timed(list, model.predict_many(arrays))

    def on_folder():
        return timed(objdet.score_folder, model, folder, work / "r.jsonl", overwrite=True)

    on_arrays()  # Warms up every shape.
    decoded, files = RATE_IMAGES / np.median([(on_arrays(), on_folder()) for _ in range(3)], axis=0)
    table(
        ("Model", "Decoded arrays, images/s", "Folder to .jsonl, images/s", "Share"),
        (f"`{model}`", f"{decoded:.2f}", f"{files:.2f}", f"{files / decoded:.1%}"),
    )


def score_small(folder, output):
    from testkit.seeded_models import tiny_detector

    objdet.score_folder(tiny_detector("yolact_resnet50"), folder, output, max_detections=5)


def memory(work, photos, model_name):
    rows = []
    for count in (2_000, 20_000):
        folder = names(work / str(count), count, photos)
        rows.append((f"{count:,}", *alone(score_small, folder, work / f"{count}.jsonl")))
    table(("Images, small seeded YOLACT", "Seconds", "Peak MB"), *rows)


def replay(folder, output, masks=False, yolo=None):
    objdet.score_folder(Replay(7, masks=masks), folder, output, batch_size=32, yolo=yolo)


def listing(work, photos, model_name):
    rows = []
    for count in (100_000, 1_000_000):
        folder, output = names(work / str(count), count), work / f"{count}.jsonl"
        rows.append((f"{count:,}", "List", *alone(find_sources, folder)))
        rows.append((f"{count:,}", "List and write the rows", *alone(replay, folder, output)))
        rows.append((f"{count:,}", "List and resume", *alone(replay, folder, output)))
    table(("Names, 7 boxes each", "Step", "Seconds", "Peak MB"), *rows)


def outputs(work, photos, model_name):
    rows = []
    for count in (5_000, 50_000):
        folder = names(work / str(count), count)
        for suffix in (".jsonl", ".json", ".csv", ".parquet"):
            output = work / f"{count}{suffix}"
            cost = alone(replay, folder, output, True)
            rows.append((f"{count:,}", suffix, *cost, f"{output.stat().st_size / 2**20:.0f}"))
        cost = alone(replay, folder, None, False, work / f"labels{count}")
        rows.append((f"{count:,}", "YOLO labels (boxes)", *cost, "-"))
    table(("Images, 7 masks each", "Output", "Seconds", "Peak MB", "File MB"), *rows)


def main():
    parts = {part.__name__: part for part in (rate, memory, listing, outputs)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    photos = list(islice(list_images(arguments.photos.resolve()), 200))
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as work:
            parts[name](Path(work), photos, arguments.model)


if __name__ == "__main__":
    main()
