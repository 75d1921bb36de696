"""How the CPU time and memory of `evaluate` grow with the dataset.

    python -m benchmarks.evaluation [--images 5000 50000] [--only boxes masks saved]

Each image has 7 objects and 100 detections, of 80 classes. A stand-in replays the detections, so
that no network hides the rest; `saved` reads them from a JSON Lines file. The peak includes torch,
which the stand-in imports.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

import objdet
from objdet.results import coco
from testkit.scoring_support import StandIn, box_mask

WIDTH, HEIGHT = 640, 480
DETECTIONS, OBJECTS = 100, 7
# Results that take turns, so that scores seldom tie and ranking them is real work.
VARIETY = 100
LINKS_TO_A_FILE = 1000


def seeded_result(seed, *, masks):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 250, (DETECTIONS, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 200, (DETECTIONS, 2))])
    return objdet.Result(
        boxes,
        np.sort(rng.random(DETECTIONS))[::-1],
        rng.integers(0, len(coco.LABELS), DETECTIONS),
        labels=coco.LABELS,
        width=WIDTH,
        height=HEIGHT,
        masks=[box_mask(tuple(box), WIDTH, HEIGHT) for box in boxes] if masks else None,
    )


class Replay(StandIn):
    def __init__(self, *, masks):
        super().__init__(labels=coco.LABELS, has_masks=masks)
        self.results = [seeded_result(seed, masks=masks) for seed in range(VARIETY)]

    def predict(self, image):
        return self.results[int(image.stem) % VARIETY]


def write_dataset(folder, count):
    """Blank images, annotations that are some of the detections, and the detections as rows."""
    rng, results = np.random.default_rng(0), Replay(masks=False).results
    rows, entries = [r.to_dict() for r in results], [r.to_coco(0) for r in results]
    images, annotations = [], []
    with (folder / "results.jsonl").open("w") as file:
        for id_ in range(count):
            path = folder / f"{id_}.jpg"
            if id_ % LINKS_TO_A_FILE:
                os.link(folder / f"{id_ - 1}.jpg", path)
            else:
                Image.new("RGB", (WIDTH, HEIGHT)).save(path)
            images.append({"id": id_, "file_name": path.name, "width": WIDTH, "height": HEIGHT})
            print(json.dumps(rows[id_ % VARIETY] | {"image": path.name}), file=file)
            for pick in rng.choice(DETECTIONS, OBJECTS, replace=False):
                entry = entries[id_ % VARIETY][pick]
                x, y, width, height = entry["bbox"]
                outline = [x, y, x + width, y, x + width, y + height, x, y + height]
                annotations.append(entry | {"image_id": id_, "segmentation": [outline]})
    pairs = zip(coco.CATEGORY_IDS, coco.LABELS, strict=True)
    categories = [{"id": id_, "name": name} for id_, name in pairs]
    dataset = {"images": images, "categories": categories, "annotations": annotations}
    (folder / "instances.json").write_text(json.dumps(dataset))


def cost(kind, folder):
    """CPU seconds and peak megabytes."""
    evaluate = objdet.evaluate
    model = folder / "results.jsonl" if kind == "saved" else Replay(masks=kind == "masks")
    start = time.process_time()
    evaluate(model, folder, folder / "instances.json", progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, peak / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    kinds = ["boxes", "masks", "saved"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs="+", default=[5_000, 50_000])
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    options = parser.parse_args()
    print("| Images | Scored | CPU seconds | Peak MB |\n|--:|---|--:|--:|")
    for count in options.images:
        with tempfile.TemporaryDirectory() as folder:
            write_dataset(Path(folder), count)
            for kind in options.only:
                # Not "spawn": on Linux its children inherit this process's peak.
                with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
                    seconds, peak = pool.submit(cost, kind, Path(folder)).result()
                print(f"| {count:,} | {kind} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
