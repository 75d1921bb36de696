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
from objdet.ops.resize import Normaliser, Placement, Size, bordered_size, place, resize
from objdet.options import Settings
from objdet.specs import Preprocess, Thresholds


class Input(NamedTuple):
    """An image on the host, resized already or not, and where it goes in the network's input."""

    pixels: Tensor
    placement: Placement

    @property
    def size(self) -> Size:
        return self.placement.size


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
    input_dtype = torch.float32

    def __init__(self, network: Network, spec: Preprocess, device: torch.device) -> None:
        self.network, self.spec, self.device = network, spec, device
        self.normalise = Normaliser(spec).to(device)
        self.ops = Ops()
        self.lock: AbstractContextManager[object] = nullcontext()

    @property
    def splits_unfilled_batches(self) -> bool:
        """Whether a batch that is not full should run image by image."""
        return False

    def prepare(self, pixels: NDArray[np.uint8], validation: bool = False) -> Input:
        """The part of pre-processing that a worker thread can do."""
        placement = place(self.spec, pixels.shape[0], pixels.shape[1], validation)
        return Input(resize(as_tensor(pixels), placement.size, self.spec), placement)

    def submit(self, inputs: Sequence[Input], settings: Settings) -> Callable[[], Output]:
        with self.exclusive():
            output = map_output(self.run(inputs, settings), Tensor.cpu)
        return lambda: output

    def run(self, inputs: Sequence[Input], settings: Settings) -> Output:
        sizes = [bordered_size(self.spec, image.size) for image in inputs]
        packed = pack(settings, sizes).to(self.device)
        return self.forward(self.collate(inputs), packed, settings.thresholds, self.ops)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Inference, untouched by an autocast region that the caller may be in."""
        with self.lock, torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            yield

    def collate(self, inputs: Sequence[Input], out: Tensor | None = None) -> Tensor:
        """Resize, normalise and pad images of one padded size into an NHWC batch."""
        if out is None:
            shape = (len(inputs), *inputs[0].placement.canvas, 3)
            out = torch.empty(shape, dtype=self.input_dtype, device=self.device)
        for canvas, (pixels, placement) in zip(out, inputs, strict=True):
            resized = resize(pixels, placement.size, self.spec).to(self.device)
            self.normalise(resized, self.normalise.pad(canvas, placement))
        return out

    def forward(self, images: Tensor, packed: Tensor, thresholds: Thresholds, ops: Ops) -> Output:
        """Of the thresholds, only those that are not in `packed` are read."""
        request = unpack(packed, self.network.classes)._replace(validation=thresholds.validation)
        output: Output = self.network(images, request, thresholds.max_detections, ops)
        return output


def as_tensor(pixels: NDArray[np.uint8]) -> Tensor:
    """A view; or a copy of a read-only array, for which torch has no tensor."""
    return torch.from_numpy(np.require(pixels, requirements="W"))


def map_output(output: Output, change: Callable[[Tensor], Tensor]) -> Output:
    fields: list[Any] = [None if field is None else change(field) for field in output]
    return Output(*fields)
