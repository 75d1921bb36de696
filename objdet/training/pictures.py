"""What a run leaves to look at: its curves, and a sheet of predictions."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from objdet.datasets import Dataset
from objdet.datasets.records import Sample
from objdet.detector import Detector
from objdet.evaluation.canvas import GRID, Canvas, Chart
from objdet.files.atomic import write_file
from objdet.images import read_image
from objdet.results import Result
from objdet.training.schedule import Progress
from objdet.training.splits import seeded_subset

_BLUE, _ORANGE = "#0072b2", "#e69f00"
_LOSS_POINTS = 60
_PHOTOS, _CELL, _GAP, _CAPTION = 8, (480, 360), 8, 28


def save_curves(progress: Progress, path: Path) -> None:
    canvas = Canvas(1380, 640)
    last, best = progress.history[-1], progress.best
    assert best is not None

    edges = np.linspace(0, last.step, min(_LOSS_POINTS, last.step) + 1).round().astype(int)
    losses = np.add.reduceat(progress.losses, edges[:-1]) / np.diff(edges)
    # The first losses are so high that they would flatten the rest.
    highest = max(1e-3, min(losses.max(), 3 * float(np.median(losses))))
    chart = Chart(canvas, 75, 65, 500)
    right, top = _draw_axes(chart, f"Training loss, now {losses[-1]:.3g}", last.epoch, highest)
    epochs = edges[1:] / last.step * last.epoch
    chart.draw_line(epochs / right, np.clip(losses / top, 0, 1), _BLUE)

    chart = Chart(canvas, 705, 65, 500)
    title = f"Validation AP, best {best.ap:.1f} at epoch {best.epoch:.1f}"
    right, top = _draw_axes(chart, title, last.epoch, 100)
    xs = np.array([point.epoch for point in progress.history]) / right
    lines = [("boxes", _BLUE, [point.box_ap for point in progress.history])]
    if last.mask_ap is not None:
        lines.append(("masks", _ORANGE, [point.mask_ap or 0.0 for point in progress.history]))
    for _, colour, aps in lines:
        ys = np.array(aps) / top
        chart.draw_line(xs, ys, colour)
        for x, y in zip(xs, ys, strict=True):
            centre = chart.left + x * chart.side, chart.top + (1 - y) * chart.side
            canvas.pen.circle(centre, 4, colour)
    chart.draw_legend([(name, colour) for name, colour, _ in lines])
    _save(canvas.image, path, "PNG")


def _draw_axes(chart: Chart, title: str, epochs: float, highest: float) -> tuple[float, float]:
    """Axes from 0 to round numbers that hold these two, and which are returned."""
    canvas, left, top, side = chart.canvas, chart.left, chart.top, chart.side
    across, up = _ticks(epochs), _ticks(highest)
    for tick, x in zip(across, np.linspace(left, left + side, len(across)), strict=True):
        canvas.pen.line((x, top, x, top + side), GRID)
        canvas.text((x, top + side + 16), f"{tick:g}", 13, align=0.5)
    for tick, y in zip(up, np.linspace(top + side, top, len(up)), strict=True):
        canvas.pen.line((left, y, left + side, y), GRID)
        canvas.text((left - 8, y), f"{tick:g}", 13, align=1)
    canvas.text((left, top - 28), title, 17)
    canvas.text((left + side / 2, top + side + 42), "epoch", align=0.5)
    return across[-1], up[-1]


def _ticks(highest: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(highest / 10))
    step = next(unit * times for times in (1, 2, 5, 10, 20) if 10 * unit * times >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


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
