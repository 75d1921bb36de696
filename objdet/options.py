"""Checking a prediction's options."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real

from objdet.errors import ObjdetError, unknown_name
from objdet.specs import Thresholds

Classes = str | int | Iterable[str | int]


def choose_thresholds(
    defaults: Thresholds,
    min_score: float | None,
    iou_threshold: float | None,
    max_detections: int | None,
) -> Thresholds:
    changes: dict[str, float] = {}
    if min_score is not None:
        changes["min_score"] = _fraction("min_score", min_score)
        changes["floor"] = min(defaults.floor, changes["min_score"])
    if iou_threshold is not None:
        changes["iou_threshold"] = _fraction("iou_threshold", iou_threshold)
    if max_detections is not None:
        changes["max_detections"] = positive("max_detections", max_detections)
    return defaults.model_copy(update=changes)


def choose_classes(labels: Sequence[str], classes: Classes | None) -> tuple[bool, ...]:
    """A flag for each label."""
    if classes is None:
        return (True,) * len(labels)
    several = isinstance(classes, Iterable) and not isinstance(classes, str)
    chosen: set[object] = set()
    for wanted in classes if several else [classes]:  # type: ignore[union-attr]
        if isinstance(wanted, str):
            if wanted not in labels:
                raise unknown_name("class", wanted, labels)
        elif not _is_whole(wanted) or wanted not in range(len(labels)):
            raise ObjdetError(
                f"unknown class {wanted!r}; give a name, or an id from 0 to {len(labels) - 1}"
            )
        chosen.add(wanted)
    return tuple(index in chosen or label in chosen for index, label in enumerate(labels))


def positive(name: str, value: int) -> int:
    if not _is_whole(value) or value < 1:
        raise ObjdetError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return int(value)


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _fraction(name: str, value: float) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= value <= 1:
        raise ObjdetError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)
