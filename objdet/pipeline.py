"""From image sources to results: read, resize, run, map back."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from objdet.batching import group, in_order, until_failure
from objdet.checkpoints.parts import ModelParts
from objdet.errors import ObjdetError
from objdet.images import ImageSource, read_image, source_path
from objdet.models.base import Output
from objdet.ops.resize import Size, padded_size
from objdet.results import Result
from objdet.runtime.build import build_engine, plain_engine
from objdet.runtime.engine import Engine, Input, Settings
from objdet.runtime.target import Target

Outcome = Result | ObjdetError

# How many batches' worth of images may pass while one waits for others of its shape.
_WINDOW = 4
_MAX_READERS = 8


@dataclass(frozen=True)
class Photo:
    """`kept` holds the pixels for drawing, where there is no path to read them from again."""

    input: Input
    width: int
    height: int
    path: str | None
    kept: NDArray[np.uint8] | None


_Read = tuple[int, Photo | ObjdetError]


def own_pixels(source: ImageSource) -> NDArray[np.uint8]:
    """The image, in memory that the caller cannot change afterwards."""
    pixels = read_image(source)
    return pixels.copy() if isinstance(source, np.ndarray | torch.Tensor) else pixels


class Pipeline:
    def __init__(self, parts: ModelParts, target: Target) -> None:
        self.parts, self.target = parts, target
        self.engine = build_engine(parts, target)

    def read(self, source: ImageSource) -> Photo:
        pixels, path = own_pixels(source), source_path(source)
        height, width = pixels.shape[:2]
        return Photo(self.engine.prepare(pixels), width, height, path, None if path else pixels)

    def start(self, photos: Sequence[Photo], settings: Settings) -> Callable[[], list[Result]]:
        """Start photos of one padded size; the function returned waits for their results."""
        inputs = [photo.input for photo in photos]
        wait = self.engine.submit(inputs, settings)

        def finish() -> list[Result]:
            output = wait()
            if not math.isfinite(output.peak) and self.target.precision != "fp32":
                output = self._wide_engine.submit(inputs, settings)()
            if not math.isfinite(output.peak):
                raise ObjdetError(
                    f"{self.parts.name} computes NaN or infinite values even in fp32: "
                    "its weights are damaged or do not suit its pre-processing"
                )
            return [self._result(output, *pair, settings) for pair in enumerate(photos)]

        return finish

    def batches(
        self, sources: Iterable[ImageSource], settings: Settings, batch_size: int
    ) -> Iterator[list[tuple[int, Outcome]]]:
        """Each batch's positions and outcomes, as it ends."""
        on_host = self.engine.device.type == "cpu"
        readers = 2 if on_host else min(_MAX_READERS, os.cpu_count() or 1)
        pool = ThreadPoolExecutor(readers, thread_name_prefix="objdet-read")
        failures: list[Exception] = []
        try:
            numbered = enumerate(until_failure(sources, failures))
            futures = (self._read_soon(pool, *pair) for pair in numbered)
            photos = in_order(futures, ahead=readers if on_host else 2 * readers)
            groups = group(photos, self._shape, batch_size, _WINDOW * batch_size)
            yield from self._run(groups, settings, batch_size, overlap=not on_host)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failures:
            raise failures[0]

    def _run(
        self, groups: Iterable[list[_Read]], settings: Settings, size: int, overlap: bool
    ) -> Iterator[list[tuple[int, Outcome]]]:
        """With `overlap`, the device works on one batch while the one before it is handed out."""
        running: list[Iterable[list[tuple[int, Outcome]]]] = []
        for batch in groups:
            for at, read in batch:
                if isinstance(read, ObjdetError):
                    yield [(at, read)]
            photos = [(at, read) for at, read in batch if isinstance(read, Photo)]
            while photos:
                positions, part = zip(*photos[:size], strict=True)
                try:
                    running.append(_collect(positions, self.start(part, settings)))
                except torch.OutOfMemoryError:
                    if len(part) == 1:
                        raise
                    size = len(part) // 2
                    continue
                photos = photos[len(part) :]
                while len(running) > overlap:
                    yield from running.pop(0)
        for last in running:
            yield from last

    def _read_soon(
        self, pool: ThreadPoolExecutor, position: int, source: ImageSource
    ) -> Future[_Read]:
        def read() -> _Read:
            try:
                return position, self.read(source)
            except ObjdetError as error:
                return position, error

        if isinstance(source, str | bytes | os.PathLike):
            return pool.submit(read)
        # Whoever made an array or a file may reuse or close it once the next image is asked for.
        done: Future[_Read] = Future()
        done.set_result(read())
        return done

    def _shape(self, read: _Read) -> Size | None:
        """Extra padding changes detections, so only equal padded sizes share a batch."""
        photo = read[1]
        return padded_size(self.engine.spec, photo.input.size) if isinstance(photo, Photo) else None

    @cached_property
    def _wide_engine(self) -> Engine:
        return plain_engine(self.parts, self.target.device)

    def _result(self, output: Output, index: int, photo: Photo, settings: Settings) -> Result:
        width, height = photo.width, photo.height
        resized_height, resized_width = photo.input.size
        scale = np.array([width / resized_width, height / resized_height] * 2, np.float32)
        placed = output.boxes.numpy()[index] * scale
        boxes = placed.clip(0, np.array([width, height] * 2, np.float32))
        scores = output.scores.numpy()[index]
        keep = scores > settings.thresholds.min_score
        if self.parts.spec.drop_empty:
            keep &= (boxes[:, 2:] > boxes[:, :2]).all(1)

        masks = mask_scores = None
        if output.masks is not None:
            grids, place = output.masks.numpy()[index], self.engine.network.place_mask
            masks = [place(grids[slot], placed[slot], width, height) for slot in keep.nonzero()[0]]
        if output.mask_scores is not None:
            mask_scores = output.mask_scores.numpy()[index][keep]
        return Result(
            boxes[keep],
            scores[keep],
            output.classes.numpy()[index][keep],
            labels=self.parts.labels,
            width=width,
            height=height,
            source=photo.path,
            masks=masks,
            mask_scores=mask_scores,
            pixels=photo.kept,
        )


def _collect(
    positions: Sequence[int], finish: Callable[[], list[Result]]
) -> Iterator[list[tuple[int, Outcome]]]:
    yield list(zip(positions, finish(), strict=True))
