"""Huge images: tiles beside SAHI, the cost of merging, and masks on a 100-megapixel photo.

python -m benchmarks.tiles COCO_FOLDER [--only accuracy|merging|memory]
"""

import argparse
import json
import math
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

import objdet
from benchmarks.mosaic import HELD_OUT, box_ap, build_mosaic
from objdet import Mask, Result
from objdet.tiling.merge import merge_views
from objdet.tiling.plan import plan_views

TILE = 640
PHOTO = Path(__file__).parents[1] / "examples" / "coffee.jpg"


def accuracy(coco_folder, numbers, min_score):
    mosaics = [build_mosaic(coco_folder, number) for number in numbers]
    model = objdet.load("detr_resnet50")
    for _ in range(3):  # Shapes that recur are compiled.
        model.predict(mosaics[0].pixels[:TILE, :TILE])

    def ours(tile):
        return lambda m: model.predict(m.pixels, min_score=min_score, tile=tile).to_coco(m.number)

    sizes = ", ".join("{1} x {0}".format(*mosaic.pixels.shape) for mosaic in mosaics)
    objects = sum(len(mosaic.annotations) for mosaic in mosaics)
    print(f"{model!r}, min_score={min_score}; mosaics of {sizes} with {objects} objects\n")
    print("| Method | Box AP | AP50 | Detections | Seconds a mosaic |\n|---|---|---|---|---|")
    for name, predict in {
        "objdet, whole image": ours(None),
        f"objdet, `tile={TILE}`": ours(TILE),
        "SAHI on transformers, its defaults": sahi(model, min_score, "GREEDYNMM", "IOS"),
        "SAHI on transformers, merging by NMS": sahi(model, min_score, "NMS", "IOU"),
    }.items():
        start = time.perf_counter()
        entries = [entry for mosaic in mosaics for entry in predict(mosaic)]
        seconds = (time.perf_counter() - start) / len(mosaics)
        ap, ap50 = box_ap(mosaics, entries)
        print(f"| {name} | {ap:.1f} | {ap50:.1f} | {len(entries)} | {seconds:.1f} |", flush=True)


def sahi(model, min_score, merge, metric):
    """SAHI's slicing with the same weights, tile size, overlap and threshold."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    detector = AutoDetectionModel.from_pretrained(
        model_type="huggingface",
        model_path="facebook/detr-resnet-50",
        confidence_threshold=min_score,
        device=model.device,
    )
    detector.perform_inference(np.zeros((TILE, TILE, 3), np.uint8))

    def predict(mosaic):
        found = get_sliced_prediction(
            Image.fromarray(mosaic.pixels),
            detector,
            slice_height=TILE,
            slice_width=TILE,
            postprocess_type=merge,
            postprocess_match_metric=metric,
            verbose=0,
        )
        return [
            {
                "image_id": mosaic.number,
                "category_id": one.category.id,
                "bbox": one.bbox.to_xywh(),
                "score": float(one.score.value),
            }
            for one in found.object_prediction_list
        ]

    return predict


def crowd(count, masks):
    """What a flawless model sees of `count` objects of one class, about 60 to a tile."""
    rng = np.random.default_rng(0)
    columns = math.ceil(math.sqrt(count))
    corners = 80 * np.stack(np.divmod(np.arange(count), columns), 1) + rng.uniform(
        0, 20, (count, 2)
    )
    objects = np.hstack([corners, corners + rng.uniform(30, 90, (count, 2))])
    views = plan_views(80 * columns + 30, 80 * columns + 30, TILE)
    grid, results = np.ones((28, 28), np.float32), []
    for x1, y1, x2, y2 in views:
        size = {"width": x2 - x1, "height": y2 - y1}
        boxes = (objects - (x1, y1, x1, y1)).clip(0, x2 - x1)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2] > 2).all(axis=1)][:300]
        found = [Mask.from_grid(grid, box, **size) for box in boxes] if masks else None
        scores, classes = np.linspace(1, 0.5, len(boxes)), np.zeros(len(boxes))
        results.append(Result(boxes, scores, classes, labels=["thing"], masks=found, **size))
    return views, results


def merging():
    print(
        "| Objects | Masks | Tiles | Detections in | Out | Merging, ms |\n|---|---|---|---|---|---|"
    )
    for masks in (False, True):
        for count in (1000, 10_000):
            views, results = crowd(count, masks)
            start = time.perf_counter()
            merged = merge_views(views, results, source=None, pixels=None)
            milliseconds = 1000 * (time.perf_counter() - start)
            print(
                f"| {count:,} | {'yes' if masks else 'no'} | {len(views) - 1} "
                f"| {sum(map(len, results)):,} | {len(merged):,} | {milliseconds:.0f} |"
            )


def save_inputs(folder, case):
    from testkit.seeded_models import seeded_checkpoint

    Image.open(PHOTO).resize((12_240, 8170)).save(folder / "huge.jpg")
    return seeded_checkpoint(case, folder)


def predict_huge(folder, case, weights):
    Image.MAX_IMAGE_PIXELS = None
    model = objdet.load(case, weights=weights)
    start = time.perf_counter()
    result = model.predict(folder / "huge.jpg", min_score=0.001, max_detections=100)
    predicted = time.perf_counter()
    size = (folder / "row.json").write_text(json.dumps(result.to_dict()))
    written = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts kibibytes.
    return (
        f"| `{case}` | {len(result)} | {np.mean([d.mask.area for d in result]) / 1e6:.1f} "
        f"| {predicted - start:.1f} | {written - predicted:.2f} | {size / 1e6:.1f} "
        f"| {peak / 1e9:.2f} |"
    )


def memory():
    print("A 100-megapixel JPEG, seeded weights, each model in a fresh process; written as RLE\n")
    print("| Model | Masks | Mean area, MP | Predict, s | Write, s | Row, MB | Peak, GB |")
    print("|---|---|---|---|---|---|---|")
    # The server is started before this process grows: a child inherits its parent's peak.
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
        for case in ("yolact_resnet101", "mask_rcnn_resnet50_detectron2"):
            with tempfile.TemporaryDirectory() as folder:
                weights = pool.submit(save_inputs, Path(folder), case).result()
                print(pool.submit(predict_huge, Path(folder), case, weights).result())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("coco", type=Path, help="a folder with images/ and instances.json")
    parser.add_argument("--only", choices=["memory", "merging", "accuracy"])
    parser.add_argument("--mosaics", type=int, nargs="+", default=HELD_OUT)
    parser.add_argument("--min-score", type=float, default=0.7)
    args = parser.parse_args()
    for name, run in {
        "memory": memory,
        "merging": merging,
        "accuracy": lambda: accuracy(args.coco, args.mosaics, args.min_score),
    }.items():
        if args.only in (None, name):
            run()
            print()


if __name__ == "__main__":
    main()
