"""From image sources to results: read, resize, run, map back."""

import logging
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from objdet.checkpoints.parts import ModelParts
from objdet.errors import ImageError, ObjdetError
from objdet.images import Frame, ImageSource, read_image, source_path
from objdet.models.base import Output
from objdet.ops.resize import Size
from objdet.options import Settings
from objdet.results import Result
from objdet.runtime import openmp
from objdet.runtime.batching import finished, group, in_order, until_failure
from objdet.runtime.build import build_engine, plain_engine
from objdet.runtime.cpu import memory_errors_as_on_a_gpu
from objdet.runtime.engine import Engine, Input
from objdet.runtime.forking import no_fork
from objdet.runtime.target import Target

Outcome = Result | ObjdetError

# How many batches' worth of images may pass while one waits for others of its shape.
_WINDOW = 4
_MAX_READERS = 8
# How many batches may be queued on a GPU while an earlier one is handed out.
_BATCHES_AHEAD = 2
_BUILDING = threading.Lock()


@dataclass(frozen=True)
class Photo:
    """`kept` holds the pixels for drawing, where there is no path to read them from again.

    `moment` is a video frame's index and time.
    """

    input: Input
    path: str | None
    kept: NDArray[np.uint8] | None
    moment: tuple[int, float] | None


_Read = tuple[int, Photo | ObjdetError]
Batch = list[tuple[int, Outcome]]


def own_pixels(source: ImageSource) -> NDArray[np.uint8]:
    """The image, in memory that the caller cannot change afterwards."""
    pixels = read_image(source)
    return pixels.copy() if isinstance(source, np.ndarray | torch.Tensor) else pixels


@contextmanager
def blaming_the_image(path: str | None) -> Iterator[None]:
    """For work whose memory grows with one image, so that a run can go on without it."""
    try:
        with memory_errors_as_on_a_gpu():
            yield
    except torch.OutOfMemoryError as error:
        raise ImageError(f"{path or 'the image'} is too big for the memory that is free") from error


class Pipeline:
    def __init__(self, parts: ModelParts, target: Target) -> None:
        self.parts, self.target = parts, target
        self.engine = build_engine(parts, target)
        self._fp32_engine: Engine | None = None

    def read(self, source: ImageSource, settings: Settings) -> Photo:
        pixels, path = own_pixels(source), source_path(source)
        with blaming_the_image(path):
            prepared = self.engine.prepare(pixels, settings.thresholds.validation)
        moment = (source.index, source.time) if isinstance(source, Frame) else None
        return Photo(prepared, path, None if path else pixels, moment)

    def start(self, photos: Sequence[Photo], settings: Settings) -> Callable[[], list[Result]]:
        """Start photos of one padded size; the function returned waits for their results."""
        inputs = [photo.input for photo in photos]
        wait = self.engine.submit(inputs, settings)

        def finish() -> list[Result]:
            output = wait()
            if not math.isfinite(output.max_activation) and self.target.precision != "fp32":
                output = self._engine_in_fp32().submit(inputs, settings)()
            if not math.isfinite(output.max_activation):
                raise ObjdetError(
                    f"{self.parts.name} computes NaN or infinite values even in fp32: "
                    "its weights are damaged or do not suit its pre-processing"
                )
            return [self._result(output, *pair, settings) for pair in enumerate(photos)]

        return finish

    def batches(
        self, sources: Iterable[ImageSource], settings: Settings, batch_size: int
    ) -> Iterator[Batch]:
        """Each batch's positions and outcomes, as it ends."""
        asynchronous = self.engine.asynchronous
        readers = min(_MAX_READERS, os.cpu_count() or 1) if asynchronous else 2
        reading = ThreadPoolExecutor(readers, thread_name_prefix="objdet-read")
        finishing = ThreadPoolExecutor(1, thread_name_prefix="objdet-results")
        failures: list[Exception] = []
        try:
            numbered = enumerate(until_failure(sources, failures))
            reads = (self._read_soon(reading, *pair, settings) for pair in numbered)
            photos = in_order(reads, ahead=2 * readers if asynchronous else readers)
            groups = group(photos, self._shape, batch_size, _WINDOW * batch_size)
            started = self._start_each(groups, settings, batch_size)
            if asynchronous:
                # This thread only feeds the device; another waits for it and builds the results.
                ends = (finishing.submit(_with_masks_encoded, finish) for finish in started)
                yield from in_order(ends, ahead=_BATCHES_AHEAD)
            else:
                yield from (finish() for finish in started)
        finally:
            for pool in (reading, finishing):
                pool.shutdown(wait=False, cancel_futures=True)
        if failures:
            raise failures[0]

    def _start_each(
        self, groups: Iterable[list[_Read]], settings: Settings, size: int
    ) -> Iterator[Callable[[], Batch]]:
        """Start the groups in batches of `size`, which halves when memory runs out."""
        for reads in groups:
            errors: Batch = [(at, read) for at, read in reads if isinstance(read, ObjdetError)]
            if errors:
                yield errors.copy
            photos = [(at, read) for at, read in reads if isinstance(read, Photo)]
            while photos:
                alone = len(photos) < size and self.engine.splits_unfilled_batches
                positions, part = zip(*photos[: 1 if alone else size], strict=True)
                try:
                    finish = self.start(part, settings)
                except torch.OutOfMemoryError:
                    if len(part) == 1:
                        raise
                    size = len(part) // 2
                    continue
                photos = photos[len(part) :]
                yield partial(_numbered, positions, finish)

    def _read_soon(
        self, pool: ThreadPoolExecutor, position: int, source: ImageSource, settings: Settings
    ) -> Future[_Read]:
        def read() -> _Read:
            try:
                return position, self.read(source, settings)
            except ObjdetError as error:
                return position, error

        def read_alone() -> _Read:
            # Once OpenMP has more workers than cores, all of them sleep between operations, and
            # waking them slows a small network by half.
            with openmp.without_workers():
                return read()

        # Whoever made an array or a file may reuse or close it once the next image is asked for.
        is_lasting = isinstance(source, str | bytes | os.PathLike)
        return pool.submit(read_alone) if is_lasting else finished(read())

    def _shape(self, read: _Read) -> Size | None:
        """Extra padding changes detections, so only equal padded sizes share a batch."""
        photo = read[1]
        return photo.input.placement.canvas if isinstance(photo, Photo) else None

    def _engine_in_fp32(self) -> Engine:
        with no_fork(), _BUILDING:
            if self._fp32_engine is None:
                logging.getLogger("objdet").warning(
                    "%s overflowed in %s, so such images are run again in fp32, which is slower; "
                    'if most are, load it with precision="fp32"',
                    self.parts.name, self.target.precision,
                )  # fmt: skip
                with torch.device("cpu"):
                    self._fp32_engine = plain_engine(self.parts, self.target.device)
            return self._fp32_engine

    def _result(self, output: Output, index: int, photo: Photo, settings: Settings) -> Result:
        placement = photo.input.placement
        (height, width), (top, left) = placement.photo, placement.corner
        scale = np.array([width / placement.size[1], height / placement.size[0]] * 2, np.float32)
        placed = (output.boxes.numpy()[index] - np.array([left, top] * 2, np.float32)) * scale
        boxes = placed.clip(0, np.array([width, height] * 2, np.float32))
        scores = output.scores.numpy()[index]
        classes = output.classes.numpy()[index]
        keep = scores > np.array(settings.min_scores, np.float32)[classes]
        if self.parts.spec.drop_empty:
            keep &= (boxes[:, 2:] > boxes[:, :2]).all(1)

        masks = mask_scores = None
        if output.masks is not None:
            grids, place = output.masks.numpy()[index], self.engine.network.place_mask
            drawn = [place(grids[slot], placed[slot], placement) for slot in keep.nonzero()[0]]
            keep[keep.nonzero()] = [mask is not None for mask in drawn]
            masks = [mask for mask in drawn if mask is not None]
        if output.mask_scores is not None:
            mask_scores = output.mask_scores.numpy()[index][keep]
        result = Result(
            boxes[keep],
            scores[keep],
            classes[keep],
            labels=self.parts.labels,
            width=width,
            height=height,
            source=photo.path,
            masks=masks,
            mask_scores=mask_scores,
            pixels=photo.kept,
        )
        return result.at_frame(*photo.moment) if photo.moment else result


def _numbered(positions: Sequence[int], finish: Callable[[], list[Result]]) -> Batch:
    return list(zip(positions, finish(), strict=True))


def _with_masks_encoded(finish: Callable[[], Batch]) -> Batch:
    batch = finish()
    for _, outcome in batch:
        if isinstance(outcome, Result):
            for mask in outcome.masks or ():
                _ = mask.area  # A mask's first use turns its grid into run lengths.
    return batch
