"""What a run's rows were made with, and whether another run may add to them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from objdet.options import choose_thresholds
from objdet.scoring.rows import Options, chosen_classes

if TYPE_CHECKING:
    from objdet.detector import Detector

Settings: TypeAlias = dict[str, Any]

_AUTO = "auto_precision"


def run_settings(model: "Detector", options: Options, stride: int) -> Settings:
    """Whatever changes a row, with defaults filled in, so that naming a default changes nothing."""
    limits = choose_thresholds(
        model.thresholds,
        options.get("min_score"),
        options.get("iou_threshold"),
        options.get("max_detections"),
    )
    classes, tile = options.get("classes"), options.get("tile")
    return {
        "fingerprint": model.fingerprint,
        "precision": model.precision,
        _AUTO: model.requested.precision == "auto",
        "min_score": limits.min_score,
        "iou_threshold": limits.iou_threshold,
        "max_detections": limits.max_detections,
        "classes": None if classes is None else chosen_classes(model.labels, classes),
        "tile": tile and int(tile),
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
    return settings | {"fingerprint": recorded, _AUTO: settings.get("precision") != "int8"}
