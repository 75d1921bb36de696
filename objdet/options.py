"""A prediction's options, and the checks of numbers that users give."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Self, TypedDict

from objdet.errors import ObjdetError, unknown_name
from objdet.specs import Thresholds

Classes = str | int | Iterable[str | int]
MinScore = float | Mapping[str, float] | Mapping[int, float] | Mapping[str | int, float]

SMALLEST_TILE = 32
# No score exceeds this, and no overlap.
NEVER = 1.0
# Where a model has no NMS of its own. Two boxes of one object overlap by far more, and neighbours
# in a crowd seldom do.
_MERGING_IOU = 0.7


class Options(TypedDict, total=False):
    """The options of `Detector.predict`."""

    min_score: MinScore | None
    iou_threshold: float | None
    max_detections: int | None
    classes: Classes | None
    merge_classes: bool
    tile: int | None


class BatchOptions(Options, total=False):
    """The options of `Detector.predict_many`."""

    batch_size: int | None


@dataclass(frozen=True)
class Settings:
    """One call's options, checked and with the defaults filled in.

    `min_scores` has each class's threshold, which is `NEVER` for one that is not wanted.
    `thresholds.min_score` is that of the classes which were given none of their own.
    """

    thresholds: Thresholds
    min_scores: tuple[float, ...]
    merge_classes: bool = False
    tile: int | None = None

    @classmethod
    def for_all_classes(cls, thresholds: Thresholds, classes: int) -> Self:
        return cls(thresholds, (thresholds.min_score,) * classes)


def choose_settings(defaults: Thresholds, labels: Sequence[str], options: Options) -> Settings:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(str(unknown_name("option", min(unknown), Options.__annotations__)))
    min_score, merge_classes = options.get("min_score"), options.get("merge_classes", False)
    if merge_classes not in (True, False):
        raise ObjdetError(f"merge_classes must be True or False, not {merge_classes!r}")
    if merge_classes and defaults.iou_threshold == NEVER:
        defaults = defaults.replace(iou_threshold=_MERGING_IOU)
    thresholds = choose_thresholds(
        defaults,
        None if isinstance(min_score, Mapping) else min_score,
        options.get("iou_threshold"),
        options.get("max_detections"),
    )
    min_scores = [thresholds.min_score] * len(labels)
    if isinstance(min_score, Mapping):
        for name, score in min_score.items():
            for class_id in class_ids(labels, name):
                min_scores[class_id] = fraction(f"min_score of {name!r}", score)
        lowest = min(thresholds.eval_min_score, *min_scores)
        thresholds = thresholds.replace(eval_min_score=lowest)
    if (classes := options.get("classes")) is not None:
        wanted = set(class_ids(labels, classes))
        min_scores = [score if n in wanted else NEVER for n, score in enumerate(min_scores)]
    if (tile := options.get("tile")) is not None:
        tile = whole_number("tile", tile, least=SMALLEST_TILE)
    return Settings(thresholds, tuple(min_scores), bool(merge_classes), tile)


def choose_thresholds(
    defaults: Thresholds,
    min_score: float | None,
    iou_threshold: float | None,
    max_detections: int | None,
) -> Thresholds:
    changes: dict[str, float] = {}
    if min_score is not None:
        changes["min_score"] = fraction("min_score", min_score)
        changes["eval_min_score"] = min(defaults.eval_min_score, changes["min_score"])
    if iou_threshold is not None:
        changes["iou_threshold"] = fraction("iou_threshold", iou_threshold)
    if max_detections is not None:
        changes["max_detections"] = whole_number("max_detections", max_detections)
    return defaults.model_copy(update=changes)


def class_ids(labels: Sequence[str], classes: Classes | None) -> list[int]:
    """In rising order, the ids of some names or ids; or of every class."""
    if classes is None:
        return list(range(len(labels)))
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
    return [index for index, label in enumerate(labels) if index in chosen or label in chosen]


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, Integral) and _is_whole(value):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    bounds = f"of {least} or more" if most is None else f"from {least} to {most}"
    raise ObjdetError(f"{name} must be a whole number {bounds}, not {value!r}")


def fraction(name: str, value: object) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) <= 1:
        raise ObjdetError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
