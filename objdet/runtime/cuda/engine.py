"""Runs batches on a GPU by the fastest path that has proved itself there."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, cast, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from objdet.errors import ObjdetError, first_line, unknown_name
from objdet.models.base import Network, Output
from objdet.nn.stages import stages_of
from objdet.ops import Ops
from objdet.ops.resize import bordered_size, place
from objdet.options import Settings
from objdet.runtime.cuda.agreement import same_pixels
from objdet.runtime.cuda.graphs import GraphCache, Replayed
from objdet.runtime.cuda.kernels import (
    Mode,
    SelfCheck,
    WrongKernelError,
    install_kernels,
    remove_kernels,
)
from objdet.runtime.cuda.streams import queue_of
from objdet.runtime.engine import Engine, Input, as_tensor, map_output, pack
from objdet.specs import Preprocess

CudaPath = Literal["graphs", "kernels", "plain"]
PATH_VARIABLE = "OBJDET_CUDA_PATH"

# A larger image is resized on the host, which bounds pinned and device memory, and the taps that
# one thread of the kernel must read.
MAX_UPLOAD_PIXELS = 16_000_000
MAX_UPLOAD_SIDE = 8192
# Past this many detections, masks for every empty slot would cost more than a sync does.
MAX_STATIC_MASKS = 300
# The self-check asks for at least this many detections, so that NMS has boxes to compare.
_CHECKED_DETECTIONS = 100

_WORDS = {"kernels": "without CUDA graphs", "plain": "in plain PyTorch"}


class CudaEngine(Engine):
    """`path` steps down from graphs to kernels to plain PyTorch when a faster one fails."""

    batch_size = 8
    asynchronous = True

    def __init__(
        self, network: Network, spec: Preprocess, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(network, spec, device)
        self.path: CudaPath = _requested_path()
        self.queue, self.graphs = queue_of(device), GraphCache(device)
        self.lock = self.queue.lock
        self._mask_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        self._process = os.getpid()
        self._check = SelfCheck()
        self._proved: set[tuple[bool, bool]] = set()
        if self.path != "graphs":
            self.graphs.switch_off(f"{PATH_VARIABLE} is {self.path}")
        if not network.replayable:
            for name, stage in stages_of(network).items():
                if stage.replayable:
                    network.set_submodule(name, Replayed(stage, self.graphs))
        if self.path != "plain":
            try:
                self.ops = install_kernels(network, self._check)
            except ImportError as error:
                self._step_down("plain", f"Triton is not installed: {first_line(error)}")
        # The weights were cast on the caller's stream.
        self.queue.compute.wait_stream(torch.cuda.current_stream(device))

    @property
    def splits_unfilled_batches(self) -> bool:
        """Each batch size needs a graph of its own, so only the full size and 1 are used."""
        return self.path == "graphs"

    def prepare(self, pixels: NDArray[np.uint8], validation: bool = False) -> Input:
        if os.getpid() != self._process:
            raise ObjdetError(
                "this model was loaded before a fork, which CUDA does not survive; start workers "
                'with multiprocessing\'s "spawn" method, or load the model in each worker'
            )
        height, width = pixels.shape[:2]
        too_large = height * width > MAX_UPLOAD_PIXELS or max(height, width) > MAX_UPLOAD_SIDE
        image = Input(as_tensor(pixels), place(self.spec, height, width, validation))
        if too_large or self.spec.filter == "bicubic" or self.path == "plain":
            image = super().prepare(pixels, validation)
        if image.pixels.dtype != torch.uint8:
            return image
        with torch.cuda.device(self.device):
            return image._replace(pixels=image.pixels.pin_memory())

    def submit(self, inputs: Sequence[Input], settings: Settings) -> Callable[[], Output]:
        stream = self.queue.compute
        with self.exclusive(), torch.cuda.device(self.device), torch.cuda.stream(stream):
            output = self._run_safely(inputs, settings)
            # These land in fresh pinned memory, before the next replay can start.
            output = map_output(output, lambda field: field.to("cpu", non_blocking=True))
            done = stream.record_event()

        def wait() -> Output:
            done.synchronize()
            return output

        return wait

    def _run_safely(self, inputs: Sequence[Input], settings: Settings) -> Output:
        if self.path == "plain":
            return self.run(inputs, settings)
        # The second tries lie outside the handlers, whose tracebacks hold the first's tensors.
        fault = None
        try:
            output = self._run_checked_if_new(inputs, settings)
        except torch.OutOfMemoryError:
            if len(self.graphs) == 0:
                raise
        except Exception as error:  # A missing compiler, header or driver each raise their own.
            fault = first_line(error)
        else:
            if self.graphs.failure and self.path == "graphs":
                self._step_down("kernels", self.graphs.failure)
            return output

        if fault is None:
            self._step_down("kernels", "the GPU ran out of memory")
            return self._run_safely(inputs, settings)
        # If the twins fail as well, the fault is this input's, and the kernels are kept.
        with self._running("twins"):
            output = self.run(inputs, settings)
        self._step_down("plain", fault)
        return output

    def _step_down(self, path: CudaPath, reason: str) -> None:
        self.path = path
        self.graphs.switch_off(reason)
        if path == "plain":
            remove_kernels(self.network)
            self.ops = Ops()
        logging.getLogger("objdet").warning(
            "objdet runs this model on %s %s, which is slower: %s",
            self.device, _WORDS[path], reason,
        )  # fmt: skip

    def _run_checked_if_new(self, inputs: Sequence[Input], settings: Settings) -> Output:
        # The kernels reach other code for a batch's later images, and for wider filters.
        shrinks = any(len(image.pixels) > image.size[0] for image in inputs)
        kind = len(inputs) > 1, shrinks
        if kind in self._proved:
            return self._run_kernels(inputs, settings)
        with self._running("both"):
            # A blank first photo would leave the kernels nothing to get wrong.
            self._run_kernels(*_busy_case(inputs, settings))
            output = self._run_kernels(inputs, settings)
        self._proved.add(kind)
        return output

    @contextmanager
    def _running(self, mode: Mode) -> Iterator[None]:
        """The twins wait for the device, so nothing is captured meanwhile."""
        self._check.mode, self.graphs.paused = mode, True
        try:
            yield
        finally:
            self._check.mode, self.graphs.paused = "kernels", False

    def _run_kernels(self, inputs: Sequence[Input], settings: Settings) -> Output:
        sizes = [bordered_size(self.spec, image.size) for image in inputs]
        (packed,) = self.queue.upload([pack(settings, sizes)])
        images, thresholds = self._collate_in_one_kernel(inputs), settings.thresholds
        limit = thresholds.max_detections
        if self.network.has_masks and limit > MAX_STATIC_MASKS:
            return self.forward(images, packed, thresholds, Ops())

        def forward(images: Tensor, packed: Tensor) -> Output:
            output = self.forward(images, packed, thresholds, self.ops)
            masks = None if output.masks is None else output.masks.to(self._mask_dtype)
            return output._replace(masks=masks)

        if self.network.replayable:
            return self.graphs.run((limit, thresholds.validation), forward, images, packed)
        return forward(images, packed)

    def _collate_in_one_kernel(self, inputs: Sequence[Input]) -> Tensor:
        from objdet.ops.kernels.preprocess import plan_resize, preprocess

        shape = (len(inputs), *inputs[0].placement.canvas, 3)
        images = torch.empty(shape, dtype=torch.float32, device=self.device)
        for slot, image in zip(images, inputs, strict=True):
            if image.pixels.dtype != torch.uint8:
                self.collate([image], slot[None])
                continue
            plan = plan_resize(tuple(image.pixels.shape[:2]), image.size, self.spec.filter)
            pixels, table = self.queue.upload([image.pixels, plan.table])
            corner = image.placement.corner
            preprocess(pixels, plan._replace(table=table), corner, self.normalise, slot)
            self.normalise.clear_beyond_border(slot, image.placement)
        checking = self._check.mode == "both"
        if checking and not same_pixels(images, self.collate(inputs), self.spec.std):
            raise WrongKernelError("resizing")
        return images


def _requested_path() -> CudaPath:
    path = os.environ.get(PATH_VARIABLE) or "graphs"
    if path not in get_args(CudaPath):
        raise unknown_name(PATH_VARIABLE, path, get_args(CudaPath))
    return cast(CudaPath, path)


def _busy_case(inputs: Sequence[Input], settings: Settings) -> tuple[list[Input], Settings]:
    """Noise in the images' place, and thresholds that let every candidate through."""
    generator = np.random.default_rng(0)
    noise = [
        Input(torch.from_numpy(generator.integers(0, 256, pixels.shape, np.uint8)), placement)
        for pixels, placement in inputs[:2]
    ]
    thresholds = settings.thresholds.replace(
        min_score=0.0, eval_min_score=0.0, iou_threshold=0.5, max_detections=_CHECKED_DETECTIONS
    )
    return noise, Settings.for_all_classes(thresholds, len(settings.min_scores))
