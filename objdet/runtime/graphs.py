"""Replaying a whole forward as one CUDA graph."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")

MAX_GRAPHS = 16
# A capture costs about three plain runs, so a shape has to show that it recurs.
RUNS_BEFORE_CAPTURE = 2
_MAX_COUNTED = 256


class _Graph(NamedTuple, Generic[T]):
    graph: torch.cuda.CUDAGraph
    inputs: tuple[Tensor, ...]
    output: T


class GraphCache(Generic[T]):
    """Graphs for the most recently used keys. Calls must take turns, on one non-default stream.

    The graphs share their memory, so an output is valid only until the next call.
    """

    def __init__(self) -> None:
        self._graphs: OrderedDict[Hashable, _Graph[T]] = OrderedDict()
        self._runs: OrderedDict[Hashable, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs.clear()

    def run(self, key: Hashable, forward: Callable[..., T], *inputs: Tensor) -> T:
        """`forward(*inputs)`. The key must cover whatever it depends on besides their values."""
        if (captured := self._graphs.get(key)) is not None:
            self._graphs.move_to_end(key)
            for static, fresh in zip(captured.inputs, inputs, strict=True):
                static.copy_(fresh)
            captured.graph.replay()
            return captured.output

        # This run is also the warm-up: cuDNN and cuBLAS set up per thread, which capture forbids.
        output = forward(*inputs)
        runs = self._runs.pop(key, 0) + 1
        if runs >= RUNS_BEFORE_CAPTURE:
            self._graphs[key] = self._capture(forward, inputs)
        else:
            self._runs[key] = runs
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)
        if len(self._runs) > _MAX_COUNTED:
            self._runs.popitem(last=False)
        return output

    def _capture(self, forward: Callable[..., T], inputs: tuple[Tensor, ...]) -> _Graph[T]:
        # torch.cuda.graph would synchronise the device and empty the application's caches.
        graph = torch.cuda.CUDAGraph()
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        # In the default mode, another thread's CUDA call would spoil the capture.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            output = forward(*inputs)
        finally:
            graph.capture_end()
        return _Graph(graph, inputs, output)


class Replayed(nn.Module):
    """One stage as a graph, for a network that cannot be captured whole."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = stage
        self.graphs: GraphCache[tuple[Tensor, ...]] = GraphCache()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.graphs.run(tuple(x.shape for x in inputs), self.stage, *inputs)
