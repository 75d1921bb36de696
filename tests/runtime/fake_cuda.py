"""Stand-ins for CUDA's streams and graphs, so that `CudaEngine` itself runs on CPU tensors.

A graph records each operation with its very tensors and Python numbers, and a replay runs those
again, so whatever a real graph would freeze is frozen here too. CUDA's traps are kept as well:
streams come from small pools; a capture is spoilt by a sync, or by an event on its stream, which
freeing pinned memory records; and destroying a graph ruins the others from its stream.
"""

import itertools
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from objdet.runtime import pipeline
from objdet.runtime.build import build_engine, plain_engine
from objdet.runtime.cuda import CudaEngine, streams
from objdet.runtime.target import DTYPES

SYNCS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "unique", "masked_select", "equal")
POOL_SIZE = 32


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Stream:
    def __init__(self):
        self.capture = None
        self.workspace = 0

    def record_event(self):
        if self.capture is not None:
            self.capture.spoilt = True
        return SimpleNamespace(synchronize=lambda: None)

    def wait_stream(self, other):
        other.record_event()


class Graph(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.steps, self.made, self.spoilt = gpu, [], [], False

    def capture_begin(self, pool, capture_error_mode):
        assert capture_error_mode == "thread_local"
        self.stream = self.gpu.current_stream()
        self.stream.capture, self.workspace = self, self.stream.workspace
        self.__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.__name__.split(".")[0] in SYNCS:
            self.spoilt = True
        self.gpu.during_capture()
        result = operator(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in tensors_in((args, kwargs))}
        results = tensors_in(result)
        fresh = [n for n, x in enumerate(results) if x.untyped_storage().data_ptr() not in given]
        self.made += [results[n] for n in fresh]

        def step():
            again = tensors_in(operator(*args, **(kwargs or {})))
            for n in fresh:
                results[n].copy_(again[n])

        self.steps.append(step)
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        self.stream.capture = None
        if self.spoilt:
            raise RuntimeError("CUDA error: the capture was invalidated")
        for tensor in self.made:  # A real capture computes nothing.
            tensor.zero_()
        self.gpu.captures += 1

    def pool(self):
        return (0, 1)

    def replay(self):
        assert self.workspace == self.stream.workspace, "the cuBLAS workspace was freed"
        self.gpu.replays += 1
        for step in self.gpu.steps_to_replay(self.steps):
            step()

    def __del__(self):
        if hasattr(self, "stream"):
            self.stream.workspace += 1


class FakeGpu:
    """While `monkeypatch` lasts, models loaded inside `with gpu.loading()` get a `CudaEngine`.

    To inject a fault, replace `during_capture`, which runs before each captured operation, or
    `steps_to_replay`. `reserved` is the memory that the allocator reports.
    """

    def __init__(self, monkeypatch):
        self.captures = self.replays = self.reserved = 0
        self.during_capture, self.steps_to_replay = lambda: None, lambda steps: steps
        self.engines = weakref.WeakValueDictionary()
        self.monkeypatch, self.local, self.default = monkeypatch, threading.local(), Stream()
        pools = defaultdict(lambda: itertools.cycle([Stream() for _ in range(POOL_SIZE)]))

        class PooledStream:
            def __new__(cls, device, priority=0):
                return next(pools[priority])

        class NewGraph:
            def __new__(cls):
                return Graph(self)

        stand_ins = {
            "Stream": PooledStream,
            "CUDAGraph": NewGraph,
            "stream": self.on_stream,
            "current_stream": self.current_stream,
            "device": nullcontext,
            "memory_reserved": lambda device: self.reserved,
            "get_device_properties": lambda device: SimpleNamespace(total_memory=8 << 30),
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(streams, "QUEUES", {})
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
        to, subscript = torch.Tensor.to, KernelInterface.__getitem__

        def copy_or_convert(tensor, *args, non_blocking=False, **kwargs):
            if not non_blocking:
                return to(tensor, *args, **kwargs)
            copy = tensor.clone()
            weakref.finalize(copy, self.current_stream().record_event)
            return copy

        def launcher(kernel, grid):
            def launch(*args, **kwargs):
                with _disable_current_modes():
                    subscript(kernel, grid)(*args, **kwargs)

            def launch_and_record(*args, **kwargs):
                launch(*args, **kwargs)
                if (graph := self.current_stream().capture) is not None:
                    graph.steps.append(lambda: launch(*args, **kwargs))

            return launch_and_record

        monkeypatch.setattr(torch.Tensor, "to", copy_or_convert)
        monkeypatch.setattr(KernelInterface, "__getitem__", launcher)

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    @contextmanager
    def on_stream(self, stream):
        previous, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = previous

    @contextmanager
    def loading(self):
        def build(parts, target):
            # On the CPU, only fp16 is narrowed without being fused for oneDNN.
            narrow = target.precision == "fp16"
            network = (build_engine(parts, target) if narrow else plain_engine(parts)).network
            device, dtype = torch.device("cpu"), DTYPES[target.precision]
            engine = CudaEngine(network, parts.spec.preprocess, device, dtype)
            self.engines[parts.name] = engine
            return engine

        with self.monkeypatch.context() as patch:
            patch.setattr(pipeline, "build_engine", build)
            yield
