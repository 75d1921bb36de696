"""Replaying a forward as one CUDA graph."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from objdet.errors import first_line
from objdet.runtime.cuda.agreement import same_outputs
from objdet.runtime.cuda.streams import give_back_stream, take_private_stream

Outputs = tuple[Tensor | None, ...]
T = TypeVar("T", bound=Outputs)

# DETR has a shape for each aspect ratio, and a few hundred cover nearly all photos.
MAX_GRAPHS = 256
MAX_MEMORY_SHARE = 0.25
# How many shapes that came only once are remembered.
_MAX_SEEN = 4096


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    outputs: Outputs


class GraphCache:
    """One model's graphs. Calls must take turns, on one stream.

    A capture costs about three eager runs, so a shape is captured when it comes a second time. The
    graphs share their memory, so an output is valid only until the next call.

    Destroying a graph frees the cuBLAS workspace of the stream that captured it, which that
    stream's other graphs still point to. So the cache has a stream to itself and never evicts:
    once it is full, new shapes run eagerly. `failure` says why the graphs were all switched off.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failure: str | None = None
        self.paused = False
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._buffers: dict[tuple[int, torch.dtype], Tensor] = {}
        self._stream: torch.cuda.Stream | None = None
        self._spare_memory = (
            MAX_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
        )

    def __len__(self) -> int:
        return len(self._graphs)

    def __del__(self) -> None:
        self.switch_off("the model is gone")

    def switch_off(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._graphs.clear()
        self._buffers.clear()
        if self._stream is not None:
            give_back_stream(self._stream)
            self._stream = None

    def run(self, key: Hashable, forward: Callable[..., T], *inputs: Tensor) -> T:
        """`forward(*inputs)`. The key must cover whatever it depends on besides those tensors."""
        key = key, *(x.shape for x in inputs)
        if self.paused:
            self._remember(key)
            return forward(*inputs)
        if key in self._graphs:
            try:
                return cast(T, _replay(self._graphs[key], inputs))
            except RuntimeError as error:
                self.switch_off(f"a replay failed: {first_line(error)}")
        if not self._due_for_capture(key):
            return forward(*inputs)

        inputs = tuple(self._in_shared_buffer(*numbered) for numbered in enumerate(inputs))
        # This run is also the warm-up: cuDNN and cuBLAS set up per thread, which capture forbids.
        outputs = forward(*inputs)
        try:
            self._graphs[key] = self._capture(forward, inputs)
            if not same_outputs(_replay(self._graphs[key], inputs), outputs):
                self.switch_off("a replay differed from the eager run")
        except Exception as error:  # Whatever it was, the eager answer stands.
            self.switch_off(f"a capture failed: {first_line(error)}")
        return outputs

    def _due_for_capture(self, key: Hashable) -> bool:
        if self.failure or len(self._graphs) >= MAX_GRAPHS or self._spare_memory <= 0:
            return False
        seen = key in self._seen
        self._remember(key)
        return seen

    def _remember(self, key: Hashable) -> None:
        self._seen[key] = None
        if len(self._seen) > _MAX_SEEN:
            self._seen.popitem(last=False)

    def _in_shared_buffer(self, position: int, x: Tensor) -> Tensor:
        """Earlier graphs keep a buffer that is outgrown, so doubling bounds the sum of them."""
        buffer = self._buffers.get((position, x.dtype))
        if buffer is None or len(buffer) < x.numel():
            size = max(x.numel(), 0 if buffer is None else 2 * len(buffer))
            buffer = self._buffers[position, x.dtype] = x.new_empty(size)
        return buffer[: x.numel()].view(x.shape).copy_(x)

    def _capture(self, forward: Callable[..., Outputs], inputs: Sequence[Tensor]) -> _Graph:
        if self._stream is None:
            self._stream = take_private_stream(self.device)
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        reserved = torch.cuda.memory_reserved(self.device)
        # torch.cuda.graph would synchronise the device and empty the application's caches.
        graph = torch.cuda.CUDAGraph()
        with _collector_paused(), torch.cuda.stream(self._stream):
            # In the default mode, another thread's CUDA call would spoil the capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = forward(*inputs)
            finally:
                graph.capture_end()
        self._spare_memory -= max(0, torch.cuda.memory_reserved(self.device) - reserved)
        return _Graph(graph, inputs, outputs)


def _replay(captured: _Graph, inputs: Sequence[Tensor]) -> Outputs:
    for static, fresh in zip(captured.inputs, inputs, strict=True):
        static.copy_(fresh)
    captured.graph.replay()
    return captured.outputs


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The collector could free someone's graph or pinned memory, which a capture forbids."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Replayed(nn.Module):
    """One stage as a graph, for a network that cannot be captured whole."""

    def __init__(self, stage: nn.Module, graphs: GraphCache) -> None:
        super().__init__()
        self.stage, self.graphs = stage, graphs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # Copies, since the next stage's graph may reuse this one's memory.
        return tuple(x.clone() for x in self.graphs.run(id(self), self.stage, *inputs))
