"""An evaluation's pictures: its curves and its confusion matrix."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from objdet.errors import ObjdetError
from objdet.evaluation.average_precision import RECALLS
from objdet.evaluation.canvas import (
    FAINT,
    GRID,
    INK,
    Canvas,
    Chart,
    Colour,
    short_names,
    text_width,
)
from objdet.evaluation.mistakes import draw_mistakes
from objdet.evaluation.outcomes import Outcomes
from objdet.evaluation.thresholds import OperatingPoint, sweep
from objdet.files.atomic import replacing

# Okabe and Ito's colours, which the colour-blind can tell apart too.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_RIGHT, _WRONG = np.array([0, 114, 178]), np.array([213, 94, 0])
_LARGEST_MATRIX = 100


def save_plots(
    outcomes: Outcomes, point: OperatingPoint, min_scores: NDArray[np.float32], folder: Path
) -> list[Path]:
    score = point.min_score
    at = "each class's threshold" if isinstance(score, Mapping) else f"min_score {score:g}"
    pictures = {
        folder / "curves.png": _draw_curves(outcomes, point),
        folder / "confusion_matrix.png": _draw_matrix(point, at),
        folder / "mistakes.png": draw_mistakes(outcomes, min_scores, at),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, picture in pictures.items():
            with replacing(path) as draft:
                picture.save(draft, "PNG", compress_level=3)
    except OSError as error:
        raise ObjdetError(f"cannot write plots to {folder}: {error.strerror or error}") from error
    return list(pictures)


def _draw_curves(outcomes: Outcomes, point: OperatingPoint) -> Image.Image:
    canvas = Canvas(1640, 640)
    _draw_sweep(Chart(canvas, 75, 65, 500), outcomes, point)
    _draw_precision_by_recall(Chart(canvas, 830, 65, 500), outcomes)
    return canvas.image


def _draw_sweep(chart: Chart, outcomes: Outcomes, point: OperatingPoint) -> None:
    chart.draw_axes("All classes together, at IoU 0.5", "min_score", "")
    min_scores = np.linspace(0, 1, chart.side + 1, dtype=np.float32)
    objects = point.true_positives + point.false_negatives
    precision, recall, f1 = sweep(outcomes.by_box, objects, min_scores)
    legend: list[tuple[str, Colour]] = []
    if not isinstance(point.min_score, Mapping):
        chart.draw_line([point.min_score] * 2, [0, 1], FAINT)
        legend.append((f"at {point.min_score:g}:", FAINT))
    # Above every score there is no precision; below every score nothing is known.
    scores = outcomes.by_box.scores
    is_known = min_scores >= scores.min(initial=1) - 1 / chart.side
    has_any = is_known & (min_scores < scores.max(initial=0))
    for name, value, curve, shown, colour in (
        ("precision", point.precision, precision, has_any, _COLOURS[0]),
        ("recall", point.recall, recall, is_known, _COLOURS[1]),
        ("F1", point.f1, f1, is_known, INK),
    ):
        chart.draw_line(min_scores[shown], curve[shown], colour)
        legend.append((f"{name} {value:.2f}", colour))
    chart.draw_legend(legend)


def _draw_precision_by_recall(chart: Chart, outcomes: Outcomes) -> None:
    """Of many classes, only the weakest are coloured and named."""
    chart.draw_axes("Each class, with its AP at IoU 0.5", "recall", "precision")
    names = dict(zip(outcomes.classes.names, short_names(outcomes.classes.names), strict=True))
    curves = {name: curve[0, 0] for name, curve in outcomes.curves(outcomes.by_box).items()}
    ranked = sorted(curves, key=lambda name: curves[name].mean())
    mean = np.mean(list(curves.values()), axis=0)
    legend: list[tuple[str, Colour]] = [(f"mean {100 * mean.mean():.1f}", INK)]
    if others := ranked[len(_COLOURS) :]:
        legend.append((f"the best {len(others)} classes", "#d8d8d8"))
    for name in others[:: len(others) // _LARGEST_MATRIX + 1]:
        chart.draw_line(RECALLS, curves[name], "#d8d8d8", 1)
    for name, colour in reversed(list(zip(ranked, _COLOURS, strict=False))):
        chart.draw_line(RECALLS, curves[name], colour)
        legend.append((f"{names[name]} {100 * curves[name].mean():.1f}", colour))
    chart.draw_line(RECALLS, mean, INK, 3)
    chart.draw_legend(legend)


def _draw_matrix(point: OperatingPoint, at: str) -> Image.Image:
    """Without classes that never occur; of too many, those with the most mistakes."""
    matrix = point.confusion_matrix
    involved = (matrix.sum(axis=0) + matrix.sum(axis=1))[:-1]
    by_mistakes = np.argsort(2 * matrix.diagonal()[:-1] - involved, kind="stable")
    shown = np.sort(by_mistakes[involved[by_mistakes] > 0][:_LARGEST_MATRIX])
    all_names = short_names(point.labels)
    names = [all_names[class_id] for class_id in shown]
    cells = np.ix_([*shown, -1], [*shown, -1])
    shares = (matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1))[cells]
    counts = matrix[cells]

    count_size, name_size = (17, 15) if len(names) < 12 else (11, 13)
    cell = max(text_width(str(counts.max()), count_size) + 4, min(110, 640 // len(counts)), 20)
    rows, columns = [*names, "(nothing)"], [*names, "(missed)"]
    margin = max(text_width(name, name_size) for name in rows + columns) + 50
    left, top, side = margin, 80, cell * len(counts)
    canvas = Canvas(max(left + side + 30, 620), top + side + margin)
    part = f", the {len(shown)} worst classes" if len(shown) < np.count_nonzero(involved) else ""
    canvas.text((20, 26), f"Confusion matrix at {at}{part}", 17)
    canvas.text((20, 52), "Blue is right and orange wrong; darker is more of the row.", 14)
    canvas.text((18, top + side / 2), "labelled as", align=0.5, upright=True)
    canvas.text((left + side / 2, top + side + margin - 18), "found as", align=0.5)
    for step in range(len(counts) + 1):
        canvas.pen.line((left + step * cell, top, left + step * cell, top + side), GRID)
        canvas.pen.line((left, top + step * cell, left + side, top + step * cell), GRID)
    for place, (row_name, column_name) in enumerate(zip(rows, columns, strict=True)):
        middle = (place + 0.5) * cell
        canvas.text((left - 8, top + middle), row_name, name_size, align=1)
        canvas.text((left + middle, top + side + 8), column_name, name_size, align=1, upright=True)
    for row, column in np.argwhere(counts).tolist():
        strength = 0.2 + 0.8 * shares[row, column]  # Even a single mistake shows.
        hue = _RIGHT if row == column else _WRONG
        red, green, blue = np.rint(255 + (hue - 255) * strength).astype(int).tolist()
        x, y = left + column * cell, top + row * cell
        canvas.pen.rectangle((x + 1, y + 1, x + cell - 1, y + cell - 1), (red, green, blue))
        ink = "white" if strength > 0.7 else INK
        text = str(counts[row, column])
        canvas.text((x + cell / 2 + 1, y + cell / 2), text, count_size, ink, align=0.5)
    return canvas.image
