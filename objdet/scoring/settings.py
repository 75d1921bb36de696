"""What a run's rows were made with, and whether another run may add to them."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from objdet.options import NEVER, BatchOptions, Options, choose_settings, class_ids
from objdet.scoring.files import quick_digest

if TYPE_CHECKING:
    from objdet.detector import Detector

Settings: TypeAlias = dict[str, Any]

_AUTO = "auto_precision"
# Settings whose values would mean nothing in a message.
_DIGESTS = ("fingerprint", "calibration")


def run_settings(model: "Detector", options: BatchOptions, stride: int) -> Settings:
    """Whatever changes a row, with defaults filled in, so that naming a default changes nothing.

    An option that is not in use is None, as it is in a record from before the option existed.
    """
    asked = {name: value for name, value in options.items() if name != "batch_size"}
    settings = choose_settings(model.thresholds, model.labels, cast(Options, asked))
    limits, classes = settings.thresholds, options.get("classes")
    wanted = class_ids(model.labels, classes)
    min_score, own_min_scores = _split_min_scores(settings.min_scores, wanted, model.labels)
    return {
        "fingerprint": model.fingerprint,
        "precision": model.precision,
        _AUTO: model.requested.precision == "auto",
        "calibration": _calibration_digest(model),
        "merge_classes": settings.merge_classes or None,
        "min_score": limits.min_score if min_score is None else min_score,
        "class_min_scores": own_min_scores or None,
        "iou_threshold": limits.iou_threshold,
        "max_detections": limits.max_detections,
        "classes": None if classes is None else wanted,
        "tile": settings.tile,
        "validation": limits.validation or None,
        "stride": stride,
    }


def _split_min_scores(
    min_scores: Sequence[float], wanted: Sequence[int], labels: Sequence[str]
) -> tuple[float | None, dict[str, float]]:
    """The threshold that most wanted classes have, and those of the others."""
    counts = Counter(min_scores[class_id] for class_id in wanted)
    usual = max(counts, key=counts.__getitem__, default=None)
    return usual, {f"{labels[i]} ({i})": min_scores[i] for i in wanted if min_scores[i] != usual}


def _calibration_digest(model: "Detector") -> str | None:
    """Of the images that set an int8 model's ranges, wherever they lie."""
    if (folder := model.requested.calibration) is None:
        return None
    from objdet.runtime.openvino.calibration import calibration_images

    digests = sorted(map(quick_digest, calibration_images(folder)))
    return hashlib.sha256(b"".join(digests)).hexdigest()


def continued(
    before: Settings, now: Settings, model: "Detector", refuse: Callable[[str], Exception]
) -> Settings:
    """The settings of an output once a run with `now` adds to it. `refuse` takes what differs."""
    if _AUTO not in before:
        before = _from_first_release(before, model) | {"calibration": now["calibration"]}
    if before[_AUTO] and now[_AUTO] and before["precision"] != now["precision"]:
        # The rows will be in two precisions, so from here on only `auto` describes them.
        before, now = before | {"precision": "auto"}, now | {"precision": "auto"}
    for name, value in now.items():
        if name != _AUTO and before.get(name) != value:
            raise refuse(name if name in _DIGESTS else f"{name}={before.get(name)}, not {value}")
    return before


def _from_first_release(settings: Settings, model: "Detector") -> Settings:
    """objdet 0.1.0 had other fingerprints, and noted neither calibration nor the use of `auto`."""
    from objdet.runtime.fingerprint import first_release_fingerprints

    recorded = settings.get("fingerprint", "")
    if recorded != model.fingerprint and recorded in first_release_fingerprints(model.parts):
        recorded = model.fingerprint
    if not model.parts.spec.network.uses_nms:
        settings = settings | {"iou_threshold": NEVER}  # It recorded one that it never applied.
    return settings | {"fingerprint": recorded, _AUTO: settings.get("precision") != "int8"}
