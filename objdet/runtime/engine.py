"""Runs batches through a network with plain PyTorch, on any device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from objdet.models.base import Network, Output, Request
from objdet.ops import Ops
from objdet.ops.resize import Normaliser, Size, padded_size, resize, resized_size
from objdet.options import Settings
from objdet.specs import Preprocess


class Input(NamedTuple):
    """An image on the host, resized already or not, and the size that it must have."""

    pixels: Tensor
    size: Size


def pack(settings: Settings, sizes: Sequence[Size]) -> Tensor:
    """Everything in a `Request` as one vector, so that it reaches a device in one copy."""
    thresholds = settings.thresholds
    singles = [thresholds.eval_min_score, thresholds.iou_threshold, settings.merge_classes]
    sides = [side for height, width in sizes for side in (width, height)]
    return torch.tensor([*singles, *settings.min_scores, *sides], dtype=torch.float32, device="cpu")


def unpack(packed: Tensor, classes: int) -> Request:
    eval_min_score, iou_threshold, merge_classes = packed[:3]
    min_scores, sizes = packed[3 : 3 + classes], packed[3 + classes :].view(-1, 2)
    return Request(sizes, min_scores, eval_min_score, iou_threshold, merge_classes > 0)


class Engine:
    """`submit` starts a batch and returns a function that gives its output on the host.

    An `asynchronous` engine returns before the batch has ended. `path` is the CUDA engine's.
    """

    batch_size = 1
    asynchronous = False
    path: str | None = None

    def __init__(self, network: Network, spec: Preprocess, device: torch.device) -> None:
        self.network, self.spec, self.device = network, spec, device
        self.normalise = Normaliser(spec).to(device)
        self.ops = Ops()
        self.lock: AbstractContextManager[object] = nullcontext()

    @property
    def splits_unfilled_batches(self) -> bool:
        """Whether a batch that is not full should run image by image."""
        return False

    def prepare(self, pixels: NDArray[np.uint8]) -> Input:
        """The part of pre-processing that a worker thread can do."""
        size = resized_size(self.spec, *pixels.shape[:2])
        return Input(resize(as_tensor(pixels), size, self.spec), size)

    def submit(self, inputs: Sequence[Input], settings: Settings) -> Callable[[], Output]:
        with self.exclusive():
            output = map_output(self.run(inputs, settings), Tensor.cpu)
        return lambda: output

    def run(self, inputs: Sequence[Input], settings: Settings) -> Output:
        packed = pack(settings, [image.size for image in inputs]).to(self.device)
        limit = settings.thresholds.max_detections
        return self.forward(self.collate(inputs), packed, limit, self.ops)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Inference, untouched by an autocast region that the caller may be in."""
        with self.lock, torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            yield

    def collate(self, inputs: Sequence[Input], out: Tensor | None = None) -> Tensor:
        """Resize, normalise and pad images of one padded size into an NHWC batch."""
        if out is None:
            shape = (len(inputs), *padded_size(self.spec, inputs[0].size), 3)
            out = torch.empty(shape, dtype=torch.float32, device=self.device)
        for slot, (pixels, (height, width)) in zip(out, inputs, strict=True):
            if slot.shape[:2] != (height, width):
                slot.zero_()
            resized = resize(pixels, (height, width), self.spec).to(self.device)
            self.normalise(resized, slot[:height, :width])
        return out

    def forward(self, images: Tensor, packed: Tensor, limit: int, ops: Ops) -> Output:
        output: Output = self.network(images, unpack(packed, self.network.classes), limit, ops)
        return output


def as_tensor(pixels: NDArray[np.uint8]) -> Tensor:
    """A view; or a copy of a read-only array, for which torch has no tensor."""
    return torch.from_numpy(np.require(pixels, requirements="W"))


def map_output(output: Output, change: Callable[[Tensor], Tensor]) -> Output:
    fields: list[Any] = [None if field is None else change(field) for field in output]
    return Output(*fields)
