"""The CUDA path: Triton kernels, CUDA graphs, pinned copies, and one host sync for each batch."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from objdet.models.base import Network, Output
from objdet.nn.layers import LEAKY_SLOPE, Conv, stages_of
from objdet.ops import Ops
from objdet.ops.resize import resized_size
from objdet.runtime.engine import Engine, Input, Settings, as_tensor, map_output
from objdet.runtime.graphs import GraphCache, Replayed
from objdet.specs import Preprocess

# A larger image is resized on the host, which bounds pinned and device memory.
MAX_UPLOAD_PIXELS = 16_000_000
# Past this many detections, masks for every empty slot would cost more than a sync does.
MAX_STATIC_MASKS = 300

_SLOPES = {"none": 1.0, "relu": 0.0, "leaky_relu": LEAKY_SLOPE}

# PyTorch hands out streams from a small pool, so two models may share one, and what one queued
# there during the other's capture would become part of that graph.
_QUEUEING = threading.Lock()


class CudaEngine(Engine):
    batch_size = 8

    def __init__(
        self, network: Network, spec: Preprocess, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(network, spec, device)
        self.lock = _QUEUEING
        self.mask_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        self.graphs: GraphCache[Output] = GraphCache()
        self.uploads, self.stream = torch.cuda.Stream(device), torch.cuda.Stream(device)
        if kernels_work(device):
            self.ops = use_kernels(network)
        if not network.replayable:
            for name, stage in stages_of(network).items():
                if stage.replayable:
                    network.set_submodule(name, Replayed(stage))
        # The weights were cast on the caller's stream.
        self.stream.wait_stream(torch.cuda.current_stream(device))

    def prepare(self, pixels: NDArray[np.uint8]) -> Input:
        height, width = pixels.shape[:2]
        image = Input(as_tensor(pixels), resized_size(self.spec, height, width))
        if height * width > MAX_UPLOAD_PIXELS or self.spec.filter == "bicubic":
            image = super().prepare(pixels)
        with torch.cuda.device(self.device):
            return image._replace(pixels=image.pixels.pin_memory())

    def submit(self, inputs: Sequence[Input], settings: Settings) -> Callable[[], Output]:
        with self.exclusive(), torch.cuda.device(self.device):
            request = settings.pack([size for _, size in inputs]).pin_memory()
            packed, *pixels = self._upload([request, *(image.pixels for image in inputs)])
            with torch.cuda.stream(self.stream):
                uploaded = [Input(x, image.size) for x, image in zip(pixels, inputs, strict=True)]
                try:
                    output = self._run(self.collate(uploaded), packed, settings)
                except torch.OutOfMemoryError:
                    self.graphs.clear()
                    raise
                # These land in fresh pinned memory, before the next replay can start.
                output = map_output(output, lambda field: field.to("cpu", non_blocking=True))
                done = self.stream.record_event()

        def wait() -> Output:
            done.synchronize()
            return output

        return wait

    def _upload(self, pinned: list[Tensor]) -> list[Tensor]:
        """On a stream of its own, so that the copies overlap the batch before."""
        with torch.cuda.stream(self.uploads):
            copies = [tensor.to(self.device, non_blocking=True) for tensor in pinned]
        self.stream.wait_stream(self.uploads)
        for copy in copies:
            copy.record_stream(self.stream)
        return copies

    def _run(self, images: Tensor, packed: Tensor, settings: Settings) -> Output:
        limit = settings.thresholds.max_detections
        if not self.ops.static or (self.network.has_masks and limit > MAX_STATIC_MASKS):
            return self.forward(images, packed, limit, Ops())

        def forward(images: Tensor, packed: Tensor) -> Output:
            output = self.forward(images, packed, limit, self.ops)
            masks = None if output.masks is None else output.masks.to(self.mask_dtype)
            return output._replace(masks=masks)

        if not self.network.replayable:
            return forward(images, packed)
        return self.graphs.run((images.shape, limit), forward, images, packed)


def use_kernels(network: Network) -> Ops:
    """Give every convolution its fused epilogue, and return the Triton operations."""
    from objdet.ops.kernels import KERNELS
    from objdet.ops.kernels.epilogue import epilogue

    def fused(conv: Conv, x: Tensor, residual: Tensor | None) -> Tensor:
        return epilogue(conv.apply_weight(x, None), conv.bias, residual, _SLOPES[conv.activation])

    for layer in network.modules():
        if isinstance(layer, Conv):
            layer.fused = partial(fused, layer)
    return KERNELS


@cache
def kernels_work(device: torch.device) -> bool:
    """Only a real launch tells: Triton needs Linux, a C compiler, Python's headers, a new GPU."""
    try:
        from objdet.ops.kernels import KERNELS

        with torch.cuda.device(device):
            scores = torch.arange(8.0, device=device).view(1, 4, 2)
            best = KERNELS.select(scores, torch.zeros((), device=device), 1).scores.item()
        if best != 7:
            raise RuntimeError("a test kernel gave a wrong answer")
    except Exception as error:  # Each missing piece raises something else.
        logging.getLogger("objdet").warning(
            "Triton cannot run on %s, so objdet uses its slower PyTorch path: %s", device, error
        )
        return False
    return True
