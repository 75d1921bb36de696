"""Scoring on Ray Data: a callable for `map_batches`, and the pipeline behind `ray=True`."""

import json
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from PIL import Image

import objdet
from objdet.errors import ObjdetError
from objdet.options import BatchOptions
from objdet.scoring.ray_session import import_ray
from objdet.scoring.rows import Scored, encode_row, image_rows, make_row, ready_model

if TYPE_CHECKING:
    from objdet.detector import Detector

# One model gains little from further cores; another copy of it gains more.
_CORES_PER_WORKER = 4
# A node may be lost once or twice by chance. After that, the images are what kills the worker.
_MOST_ATTEMPTS = 4
# A few seconds' work: enough to hide Ray's cost for a task, and little to lose with a worker.
_TASK_IMAGES = {"cpu": 16, "gpu": 128}
# Ray keeps a record of every block, so a long job runs as several datasets.
_TASKS_PER_WORKER_AND_DATASET = 2000


class RayPredictor:
    """For `Dataset.map_batches`: adds a column `row`, with each image's row as JSON text.

    `model` is a name or path for `objdet.load`, a detector, or `ray.put(detector)`. `column` holds
    paths, encoded images or RGB arrays. The other options are those of `Detector.predict_many`. A
    broken image gets an error row.
    """

    def __init__(
        self,
        model: Any,
        *,
        column: str = "path",
        **options: Unpack[BatchOptions],
    ) -> None:
        ray = import_ray()
        if isinstance(model, ray.ObjectRef):
            model = ray.get(model)
        if isinstance(model, str | os.PathLike):
            model = objdet.load(model)
        self._column = column
        self._model, self._options = ready_model(model, options)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self._column not in batch:
            raise ObjdetError(f"no column {self._column!r}; pass column= one of {list(batch)}")
        images = list(batch[self._column])
        rows = np.empty(len(images), dtype=object)
        for outcomes in self._model.predict_batches(images, **self._options):
            for position, outcome in outcomes:
                image = images[position]
                key = str(image) if isinstance(image, str | os.PathLike) else None
                rows[position] = encode_row(make_row(key, key, outcome)).decode().rstrip()
        return {**batch, "row": rows}


class _Attempts:
    """Counts the starts of unfinished tasks: Ray would retry for ever one that kills its worker."""

    def __init__(self) -> None:
        self._starts: Counter[str] = Counter()

    def start(self, task: str) -> int:
        self._starts[task] += 1
        return self._starts[task]

    def finish(self, task: str) -> None:
        del self._starts[task]


class _KeyScorer:
    """The actor behind `ray_rows`. Keys travel as bytes, since Arrow's strings must be UTF-8."""

    def __init__(
        self, model: Any, root: Path, options: BatchOptions, pixel_limit: int | None, attempts: Any
    ) -> None:
        # This process is objdet's own, and must refuse just the images that the driver would.
        Image.MAX_IMAGE_PIXELS = pixel_limit
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        self._model: Detector = import_ray().get(model)
        self._root, self._options, self._attempts = root, options, attempts

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """One JSON value: the rows, or a reason to stop, which Ray would bury in tracebacks."""
        try:
            answer: object = self._score([os.fsdecode(key) for key in batch["item"]])
        except ObjdetError as error:
            answer = str(error)
        return {"answer": np.array([json.dumps(answer)], object)}

    def _score(self, keys: list[str]) -> list[Scored]:
        if not self._root.is_dir():
            raise ObjdetError(f"a worker cannot see {self._root}; mount it on every node")
        if import_ray().get(self._attempts.start.remote(keys[0])) > _MOST_ATTEMPTS:
            raise ObjdetError(
                f"{_MOST_ATTEMPTS} workers died on the images from {keys[0]!r} to {keys[-1]!r}"
            )
        batches = image_rows(self._model, self._root, keys, self._options, piped={})
        scored = [pair for pairs in batches for pair in pairs]
        self._attempts.finish.remote(keys[0])
        return scored


def _pixel_limit() -> int | None:
    """Where Pillow refuses an image here: at twice its limit, unless its warning is an error."""
    limit = Image.MAX_IMAGE_PIXELS
    strict = ("error", None, Image.DecompressionBombWarning, None, 0) in warnings.filters
    return limit if strict or limit is None else 2 * limit


def ray_rows(
    model: "Detector",
    root: Path,
    keys: Sequence[str],
    options: BatchOptions,
    *,
    workers: int | None,
) -> Iterator[list[Scored]]:
    """Like `image_rows`, over one actor per GPU or per few cores. Ray restarts one that dies."""
    ray = import_ray()
    resources = ray.cluster_resources()
    gpus = 0 if model.requested.device == "cpu" else int(resources.get("GPU", 0))
    cores = int(resources.get("CPU", 0))
    workers = workers or gpus or max(1, cores // _CORES_PER_WORKER)
    task_images = options.get("batch_size") or _TASK_IMAGES["gpu" if gpus else "cpu"]
    dataset_images = task_images * workers * _TASKS_PER_WORKER_AND_DATASET
    attempts = ray.remote(num_cpus=0)(_Attempts).remote()
    arguments = (ray.put(model), root, options, _pixel_limit(), attempts)
    for start in range(0, len(keys), dataset_images):
        items = [os.fsencode(key) for key in keys[start : start + dataset_images]]
        blocks = min(len(items), max(workers, math.ceil(len(items) / task_images)))
        dataset = ray.data.from_items(items, override_num_blocks=blocks)
        dataset.context.enable_progress_bars = False
        dataset.context.print_on_execution_start = False
        scored = dataset.map_batches(
            _KeyScorer,
            fn_constructor_args=arguments,
            batch_size=math.ceil(len(items) / blocks) if gpus else None,
            # Not a fixed pool, which would wait for ever on a cluster with room for fewer.
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
            num_cpus=max(1, min(_CORES_PER_WORKER, cores // workers)),
            num_gpus=1 if gpus else 0,
        )
        try:
            for batch in scored.iter_batches(batch_size=None, prefetch_batches=0):
                for answer in map(json.loads, batch["answer"]):
                    if isinstance(answer, str):
                        raise ObjdetError(f"Ray stopped: {answer}")
                    yield answer
        except ray.exceptions.RayError as error:
            lines = str(error).strip().splitlines()
            reason = next((line for line in lines if "Error: " in line), lines[-1])
            raise ObjdetError(f"Ray stopped: {reason}") from error
