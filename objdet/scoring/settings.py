"""What a run's rows were made with, and whether another run may add to them."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from objdet.options import NEVER, BatchOptions, Options, choose_settings, class_ids

if TYPE_CHECKING:
    from objdet.detector import Detector

Settings: TypeAlias = dict[str, Any]

_AUTO = "auto_precision"


def run_settings(model: "Detector", options: BatchOptions, stride: int) -> Settings:
    """Whatever changes a row, with defaults filled in, so that naming a default changes nothing."""
    asked = {name: value for name, value in options.items() if name != "batch_size"}
    settings = choose_settings(model.thresholds, model.labels, cast(Options, asked))
    limits, classes = settings.thresholds, options.get("classes")
    is_per_class = isinstance(options.get("min_score"), Mapping)
    return {
        "fingerprint": model.fingerprint,
        "precision": model.precision,
        _AUTO: model.requested.precision == "auto",
        "min_score": list(settings.min_scores) if is_per_class else limits.min_score,
        "iou_threshold": limits.iou_threshold,
        "max_detections": limits.max_detections,
        "classes": None if classes is None else class_ids(model.labels, classes),
        "tile": settings.tile,
        "merge_classes": settings.merge_classes or None,
        "stride": stride,
    }


def continued(
    before: Settings, now: Settings, model: "Detector", refuse: Callable[[str], Exception]
) -> Settings:
    """The settings of an output once a run with `now` adds to it. `refuse` takes what differs."""
    if _AUTO not in before:
        before = _from_first_release(before, model)
    if before[_AUTO] and now[_AUTO] and before["precision"] != now["precision"]:
        # The rows will be in two precisions, so from here on only `auto` describes them.
        before, now = before | {"precision": "auto"}, now | {"precision": "auto"}
    for name, value in now.items():
        if name != _AUTO and before.get(name) != value:
            raise refuse(
                name if name == "fingerprint" else f"{name}={before.get(name)}, not {value}"
            )
    return before


def _from_first_release(settings: Settings, model: "Detector") -> Settings:
    """objdet 0.1.0 had other fingerprints, and did not note whether `auto` chose the precision."""
    from objdet.runtime.fingerprint import first_release_fingerprints

    recorded = settings.get("fingerprint", "")
    if recorded != model.fingerprint and recorded in first_release_fingerprints(model.parts):
        recorded = model.fingerprint
    if not model.parts.spec.network.uses_nms:
        settings = settings | {"iou_threshold": NEVER}  # It recorded one that it never applied.
    return settings | {"fingerprint": recorded, _AUTO: settings.get("precision") != "int8"}
