"""Running a converted stage with OpenVINO. It takes any size, so no shape needs a compile."""

import ctypes
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from objdet.errors import import_extra
from objdet.nn.layers import Layer
from objdet.nn.stages import Stage, restore_outputs
from objdet.runtime import forking, openmp

# OpenVINO keeps kernels for each layer and input shape. Its own limit of 5,000 takes gigabytes.
# A small stage with few shapes may keep more.
_CACHED_KERNELS = 512
# A model compiled for one shape gives the same numbers, 2 to 5 ms sooner. It takes a quarter of a
# second and its own copy of the weights, so it is only for the commonest shapes.
_USES_BEFORE_STATIC = 4
_MAX_STATIC_SHAPES = 6
_MAX_STATIC_WEIGHTS = 64_000_000

Shapes = tuple[tuple[int, ...], ...]


@cache
def import_quietly(module: str) -> Any:
    """OpenVINO and NNCF report their use, unless the module that does so cannot be imported."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_extra(module, "openvino", "the OpenVINO backend")


@contextmanager
def keeping_signal_stack() -> Iterator[None]:
    """Undo OpenVINO's change of this thread's signal stack.

    Each core installs its own and frees it when it goes. Unless cores go in reverse order, and in
    the thread that made them, a freed stack stays in use and the next signal crashes the process.
    """
    if sys.platform != "linux":
        yield
        return
    stack = ctypes.create_string_buffer(64)  # Room for a stack_t.
    ctypes.pythonapi.sigaltstack(None, stack)
    try:
        yield
    finally:
        ctypes.pythonapi.sigaltstack(stack, None)


class CompiledStage(nn.Module):
    """Stands in for a `Stage`. Its outputs are valid until its next call."""

    def __init__(self, model: Any, stage: Stage, precision: str) -> None:
        super().__init__()
        precise = [layer.precise for layer in stage.modules() if isinstance(layer, Layer)]
        self.bf16 = precision == "bf16" and not all(precise)
        ov = import_quietly("openvino")
        ports = ov.preprocess.PrePostProcessor(model)
        narrowed = [(ports.input, model.inputs)]
        # A stage has one precision, but a last layer sums in fp32, and an fp32 output keeps that.
        if not any(precise):
            narrowed.append((ports.output, model.outputs))
        for side, ends in narrowed:
            for index, port in enumerate(ends):
                # Maps are large, and widening them would be much of their cost.
                if self.bf16 and len(port.get_partial_shape()) == 4:
                    side(index).tensor().set_element_type(ov.Type.bf16)
        self.named_outputs = stage.named_outputs
        self.model = ports.build()
        self.input_types = [port.get_element_type() for port in self.model.inputs]
        weights = sum(tensor.numel() for tensor in stage.buffers())
        affordable = min(_MAX_STATIC_SHAPES, _MAX_STATIC_WEIGHTS // weights)
        self.static_shapes = affordable if stage.has_few_shapes else 0
        self.cached_kernels = _CACHED_KERNELS * (4 if self.static_shapes else 1)
        self.uses: Counter[Shapes] = Counter()
        # The one under None takes any shapes.
        self.requests: dict[Shapes | None, Any] = {None: _RUNTIME.compile(self, self.model)}

    def forward(self, *inputs: Tensor) -> Any:
        ov = import_quietly("openvino")
        request = self._request_for(tuple(tuple(x.shape) for x in inputs))
        alive = []
        for index, (x, kind) in enumerate(zip(inputs, self.input_types, strict=True)):
            x = x.bfloat16().view(torch.int16) if kind == ov.Type.bf16 else x.float()
            alive.append(x.contiguous().numpy())
            request.set_input_tensor(index, ov.Tensor(alive[-1], ov.Shape([*x.shape]), kind))
        # Idle, they would spin on the cores that OpenVINO needs.
        openmp.stop_workers()
        request.infer(share_outputs=True)
        outputs = tuple(
            torch.from_numpy(output.data.view(np.int16)).view(torch.bfloat16)
            if output.element_type == ov.Type.bf16
            else torch.from_numpy(output.data)
            for output in request.output_tensors
        )
        return restore_outputs(self.named_outputs, outputs)

    def _request_for(self, shapes: Shapes) -> Any:
        if shapes in self.requests:
            return self.requests[shapes]
        if len(self.requests.keys() - {None}) < self.static_shapes:
            self.uses[shapes] += 1
            if self.uses[shapes] >= _USES_BEFORE_STATIC:
                model = self.model.clone()
                model.reshape(dict(enumerate(map(list, shapes))))
                return self.requests.setdefault(shapes, _RUNTIME.compile(self, model))
        if None not in self.requests:
            self.requests[None] = _RUNTIME.compile(self, self.model)
        return self.requests[None]


class _Runtime:
    """Compiles stages, and undoes that before a fork, since OpenVINO's threads end no other way.

    A child that inherited them would run on one core, and hang when it drops a model or exits.
    """

    def __init__(self) -> None:
        self.stages: WeakSet[CompiledStage] = WeakSet()
        self.started = False
        # The process whose threads could not be ended, as the application uses OpenVINO too.
        self.owner_of_threads: int | None = None

    @keeping_signal_stack()
    def compile(self, stage: CompiledStage, model: Any) -> Any:
        """A request that runs a model of the stage's."""
        threads = openmp.thread_count()
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if stage.bf16 else "f32",
            "INFERENCE_NUM_THREADS": threads,
            # Processes that each use part of a machine would all pin to the same part.
            "ENABLE_CPU_PINNING": threads == os.cpu_count(),
            "CPU_RUNTIME_CACHE_CAPACITY": stage.cached_kernels,
        }
        # No streams means the caller's thread. One stream of one thread swallows every error, a
        # failed allocation included, and leaves the outputs of the call before.
        core = import_quietly("openvino").Core()
        _, cores = core.get_property("CPU", "RANGE_FOR_STREAMS")
        if min(threads, cores) == 1 or self.owner_of_threads not in (None, os.getpid()):
            settings |= {"NUM_STREAMS": "0", "ENABLE_CPU_PINNING": False}
        self.stages.add(stage)
        self.started = True
        return core.compile_model(model, "CPU", settings).create_infer_request()

    def stop(self) -> None:
        if not self.started:
            return
        self.started = False
        ov = import_quietly("openvino")
        # All cores share this flag, which ends the workers when the last core goes, and goes too.
        flag, core = "FORCE_TBB_TERMINATE", ov.Core()
        before = core.get_property(flag)
        core.set_property({flag: True})
        for stage in self.stages:
            stage.requests.clear()
        del core
        if ov.Core().get_property(flag):
            ov.Core().set_property({flag: before})
            self.owner_of_threads = self.owner_of_threads or os.getpid()


_RUNTIME = _Runtime()
forking.before_fork.append(_RUNTIME.stop)
