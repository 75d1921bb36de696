"""The rows of a results file, and how a model makes them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from objdet.errors import ObjdetError
from objdet.images import Frame, ImageSource
from objdet.options import BatchOptions
from objdet.results import Result
from objdet.runtime import batching
from objdet.scoring.stamps import Stamp, take_stamp

if TYPE_CHECKING:
    from objdet.detector import Detector

Row: TypeAlias = dict[str, Any]
# A row, and the stamp of its file if it is the first row made from it.
Scored: TypeAlias = tuple[Row, Stamp | None]
ModelSource: TypeAlias = "Detector | Callable[[], Detector]"

# In a mapping of thresholds, the key for every class that it does not name. No class has this name.
OTHER_CLASSES = ""

# Enough to hide a network disk's delay; checksums take next to no CPU.
_STAMP_THREADS = 4


def ready_model(model: ModelSource, options: BatchOptions) -> tuple["Detector", BatchOptions]:
    """The model, loaded now if it was put off, and the options once it has accepted them."""
    detector = model() if callable(model) else model
    options = typed_options(options, detector.labels)
    detector.predict_batches([], **options)  # Checks the options, and predicts nothing.
    return detector, options


def typed_options(options: BatchOptions, labels: Sequence[str]) -> BatchOptions:
    """The options, with classes as a command line gives them turned into names and ids."""
    if (classes := options.get("classes")) is not None:
        is_one = isinstance(classes, str) or not isinstance(classes, Iterable)
        given: Any = [classes] if is_one else classes
        parts = [part for text in given for part in _typed_classes(text, labels)]
        options = options | {"classes": parts}
    if isinstance(min_score := options.get("min_score"), Mapping):
        options = options | {"min_score": _typed_min_scores(min_score, labels)}
    return options


def _typed_min_scores(given: Mapping[Any, float], labels: Sequence[str]) -> dict[str | int, float]:
    min_scores: dict[str | int, float] = {}
    if OTHER_CLASSES in given:
        min_scores = dict.fromkeys(range(len(labels)), given[OTHER_CLASSES])
    for text, score in given.items():
        if text != OTHER_CLASSES:
            min_scores |= dict.fromkeys(_typed_classes(text, labels), score)
    return min_scores


def _typed_classes(text: str | int, labels: Sequence[str]) -> list[str | int]:
    """Names and ids with commas between, as typed. A class's own name wins, even "7"."""
    if not isinstance(text, str) or text in labels:
        return [text]
    parts = [part.strip() for part in text.split(",")]
    return [int(part) if part.isdecimal() and part not in labels else part for part in parts]


def make_row(key: str | None, path: object, outcome: Result | ObjdetError) -> Row:
    if isinstance(outcome, ObjdetError):
        # The key names the file, and a results file should not depend on where the folder lies.
        cause = str(outcome).removeprefix(f"cannot read {path}: ")
        return {"image": key, "error": cause.removeprefix("cannot read the image: ")}
    return {**outcome.to_dict(), "image": key}


def encode_row(row: Row) -> bytes:
    # A file name's undecodable bytes are lone surrogates, and backslashreplace writes those as the
    # JSON escapes that read back as the same name.
    return (json.dumps(row, ensure_ascii=False) + "\n").encode("utf-8", "backslashreplace")


def image_rows(
    model: "Detector",
    root: Path,
    keys: Sequence[str],
    options: BatchOptions,
    piped: Mapping[str, bytes],
) -> Iterator[list[Scored]]:
    """The rows of each batch as it ends. `piped` has the bytes of the keys that were pipes."""
    stamps: dict[int, Stamp | None] = {}

    def stamped_images(threads: ThreadPoolExecutor) -> Iterator[ImageSource]:
        # Stamped before it is read, so a file that is replaced at any time after shows as changed.
        futures = (threads.submit(take_stamp, root / key) for key in keys)
        for position, stamp in enumerate(batching.in_order(futures, ahead=_STAMP_THREADS)):
            stamps[position] = stamp
            yield piped.get(keys[position], root / keys[position])

    with ThreadPoolExecutor(_STAMP_THREADS) as threads:
        for batch in model.predict_batches(stamped_images(threads), **options):
            yield [
                (make_row(keys[position], root / keys[position], outcome), stamps.pop(position))
                for position, outcome in batch
            ]


def in_source_order(
    batches: Iterator[list[Scored]], keys: Sequence[str], size: int
) -> Iterator[list[Scored]]:
    """The same rows in batches of `size`, in the order of `keys`."""
    positions = {key: position for position, key in enumerate(keys)}
    numbered = (
        [(positions[row["image"]], (row, stamp)) for row, stamp in batch] for batch in batches
    )
    ordered = batching.reorder(numbered)
    while batch := list(islice(ordered, size)):
        yield batch


def frame_rows(
    model: "Detector", root: Path, key: str, frames: Iterator[Frame], options: BatchOptions
) -> Iterator[Row]:
    """A row for each frame or page, then an error row if the file breaks."""
    failures: list[Row] = []

    def pictures() -> Iterator[Frame]:
        # Ending quietly lets the frames that still wait for their batch be scored.
        try:
            yield from frames
        except ObjdetError as error:
            failures.append(make_row(key, root / key, error))

    for result in model.predict_many(pictures(), **options):
        yield make_row(key, None, result)
    yield from failures
