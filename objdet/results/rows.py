"""The plain-data form of a result, and reading it as JSON, Parquet and pandas hand it back."""

import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NotRequired

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

from objdet.errors import ObjdetError
from objdet.results import coco
from objdet.results.masks import Rle

# A row's labels are a list as long as its highest class id, so a wild id must not fill memory.
_MAX_CLASSES = 100_000


class DetectionRow(TypedDict):
    """One object. `box` is x1, y1, x2, y2, in pixels of the upright image."""

    class_id: int
    label: str
    score: float
    box: list[float]
    mask: NotRequired[Rle | None]
    mask_score: NotRequired[float | None]


class ResultRow(TypedDict):
    """The objects in one image, by falling score. A video's frame has `frame` and `time`."""

    image: NotRequired[str | None]
    frame: NotRequired[int | None]
    time: NotRequired[float | None]
    width: int
    height: int
    detections: list[DetectionRow]


def decimals(values: NDArray[np.float32]) -> Any:
    """Floats that print with the fewest digits that still read back as the same float32."""
    return values.astype("S16").astype(np.float64).tolist()


def optional_number(row: Mapping[str, Any], name: str) -> float | None:
    """None for a number that is absent, which a table holds as None, NaN or pandas' NA."""
    value = row.get(name)
    if isinstance(value, str):
        raise ValueError(f"{name} must be a number")
    return float(value) if isinstance(value, Real) and not math.isnan(value) else None


def optional_text(row: Mapping[str, Any], name: str) -> str | None:
    value = row.get(name)
    return os.fspath(value) if isinstance(value, str | os.PathLike) else None


def boxes_and_scores(detections: Sequence[Mapping[str, Any]]) -> NDArray[np.float32]:
    """N x 5: each box, then its score."""
    if any(len(detection["box"]) != 4 for detection in detections):
        raise ValueError("a box must have four numbers")
    numbers = np.array([[*d["box"], d["score"]] for d in detections], np.float32).reshape(-1, 5)
    if not np.isfinite(numbers).all():
        raise ValueError("boxes and scores must be finite numbers")
    return numbers


def labels_of(detections: Sequence[Mapping[str, Any]]) -> Sequence[str]:
    """A model's class names, as far as one row shows them."""
    names: dict[int, str] = {}
    for detection in detections:
        class_id, label = operator.index(detection["class_id"]), detection["label"]
        if not 0 <= class_id < _MAX_CLASSES:
            raise ValueError(f"class_id {class_id} is not from 0 to {_MAX_CLASSES - 1}")
        if not isinstance(label, str) or names.setdefault(class_id, label) != label:
            raise ValueError(f"class_id {class_id} must have one label, a string")
    if all(i < len(coco.LABELS) and coco.LABELS[i] == name for i, name in names.items()):
        return coco.LABELS
    return [names.get(class_id, f"class_{class_id}") for class_id in range(max(names) + 1)]


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns the errors that data of the wrong shape causes into one that says so."""
    try:
        yield
    except KeyError as error:
        raise ObjdetError(f"not {what}: it has no {error}") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise ObjdetError(f"not {what}: {error}") from error
