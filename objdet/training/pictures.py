"""What a run leaves to look at: its curves, and a sheet of predictions."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from objdet.datasets import Dataset
from objdet.datasets.records import Sample
from objdet.detector import Detector
from objdet.evaluation.canvas import Canvas, Chart
from objdet.files.atomic import write_file
from objdet.images import read_image
from objdet.results import Result
from objdet.training.schedule import Progress
from objdet.training.splits import seeded_subset

_BLUE, _ORANGE = "#0072b2", "#e69f00"
_LOSS_POINTS = 100
_PHOTOS, _CELL, _GAP, _CAPTION = 8, (480, 360), 8, 28


def save_curves(progress: Progress, path: Path) -> None:
    canvas = Canvas(1380, 640)
    last, best = progress.history[-1], progress.best
    assert best is not None
    across = f"share of {last.epoch:.1f} epochs ({last.step:,} steps)"

    groups = np.array_split(progress.losses, min(_LOSS_POINTS, last.step))
    losses = np.array([group.mean() for group in groups])
    highest = max(losses.max(), 1e-9)
    chart = Chart(canvas, 75, 65, 500)
    chart.draw_axes(f"Training loss, now {losses[-1]:.3g}", across, f"loss / {highest:.3g}")
    chart.draw_line(np.cumsum(list(map(len, groups))) / last.step, losses / highest, _BLUE)

    chart = Chart(canvas, 705, 65, 500)
    chart.draw_axes(
        f"Validation AP, best {best.ap:.1f} at epoch {best.epoch:.1f}", across, "AP / 100"
    )
    xs = np.array([point.step for point in progress.history]) / last.step
    lines = [("boxes", _BLUE, [point.box_ap for point in progress.history])]
    if last.mask_ap is not None:
        lines.append(("masks", _ORANGE, [point.mask_ap or 0.0 for point in progress.history]))
    for _, colour, aps in lines:
        ys = np.array(aps) / 100
        chart.draw_line(xs, ys, colour)
        for x, y in zip(xs, ys, strict=True):
            centre = chart.left + x * chart.side, chart.top + (1 - y) * chart.side
            canvas.pen.circle(centre, 4, colour)
    chart.draw_legend([(name, colour) for name, colour, _ in lines])
    _save(canvas.image, path, "PNG")


def save_predictions(model: Detector, dataset: Dataset, path: Path) -> None:
    """Some validation images, two to a row, each with its labels and then its predictions."""
    samples = seeded_subset(dataset, _PHOTOS).samples
    width, height = _CELL[0] + _GAP, _CELL[1] + _CAPTION
    canvas = Canvas(4 * width + _GAP, math.ceil(len(samples) / 2) * height + _GAP)
    predicted = f"predicted, above {model.thresholds.min_score:g}"
    for index, sample in enumerate(samples):
        pixels = read_image(sample.path)
        pair = {"labelled": _labelled(sample, dataset), predicted: model.predict(pixels)}
        for side, (caption, result) in enumerate(pair.items()):
            left, top = _GAP + (index % 2 * 2 + side) * width, index // 2 * height
            canvas.text((left, top + _CAPTION / 2 + 2), caption)
            canvas.image.paste(ImageOps.contain(result.draw(pixels), _CELL), (left, top + _CAPTION))
    _save(canvas.image, path, "JPEG")


def _labelled(sample: Sample, dataset: Dataset) -> Result:
    masks = [mask for mask in sample.masks() if mask is not None]
    return Result(
        sample.boxes.clip(0, [sample.width, sample.height] * 2),
        np.ones(len(sample.boxes)),
        sample.class_ids,
        labels=dataset.labels,
        width=sample.width,
        height=sample.height,
        masks=masks if len(masks) == len(sample.boxes) else None,
    )


def _save(picture: Image.Image, path: Path, kind: str) -> None:
    data = io.BytesIO()
    picture.save(data, kind, quality=90)
    write_file(path, data.getvalue(), "write")
