"""Huge annotated images, made by laying COCO images side by side at their own size."""

import contextlib
import io
import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from objdet.images import read_image
from objdet.results.coco import CATEGORY_IDS

# The images are dealt into this many mosaics. The merge's constants were chosen on the first
# three, so figures are reported on the others.
MOSAIC_COUNT = 6
HELD_OUT = (3, 4, 5)


@dataclass
class Mosaic:
    number: int
    pixels: np.ndarray
    annotations: list[dict]


def build_mosaic(coco_folder: Path, number: int) -> Mosaic:
    """Rows of every sixth image of `coco_folder` (images/, instances.json), with their boxes."""
    dataset = json.loads((coco_folder / "instances.json").read_text())
    images = sorted(dataset["images"], key=lambda image: image["id"])[number::MOSAIC_COUNT][:24]
    images.sort(key=lambda image: image["height"])
    row_width = 1.25 * math.sqrt(sum(image["width"] * image["height"] for image in images))
    corners, x, y, right, bottom = {}, 0, 0, 0, 0
    for image in images:
        if x + image["width"] > row_width:
            x, y = 0, bottom
        corners[image["id"]] = (x, y)
        x += image["width"]
        right, bottom = max(right, x), max(bottom, y + image["height"])

    pixels = np.full((bottom, right, 3), 114, np.uint8)
    for image in images:
        x, y = corners[image["id"]]
        photo = read_image(coco_folder / "images" / image["file_name"])
        pixels[y : y + image["height"], x : x + image["width"]] = photo
    annotations = [
        {key: annotation[key] for key in ("id", "category_id", "area", "iscrowd")}
        | {"image_id": number, "bbox": np.add(annotation["bbox"], (*corner, 0, 0)).tolist()}
        for annotation in dataset["annotations"]
        if (corner := corners.get(annotation["image_id"]))
    ]
    return Mosaic(number, pixels, annotations)


def box_ap(mosaics: list[Mosaic], entries: list[dict]) -> tuple[float, float]:
    """COCO's box AP and AP50 of `entries`, without its cap of 100 detections an image."""
    if not entries:
        return 0.0, 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": mosaic.number} for mosaic in mosaics],
            "annotations": [annotation for mosaic in mosaics for annotation in mosaic.annotations],
            "categories": [{"id": category} for category in CATEGORY_IDS],
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(entries), "bbox")
        evaluation.params.maxDets = [len(entries)]
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, math.inf]], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"]
    return tuple(100 * float(part[part > -1].mean()) for part in (precision, precision[0]))
