"""Running a network's stages with OpenVINO. Sizes stay dynamic, so no shape needs a compile."""

import ctypes
import hashlib
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from objdet.checkpoints.parts import ModelParts
from objdet.errors import import_extra
from objdet.files.cache import cache_dir
from objdet.nn.layers import Layer
from objdet.nn.stages import Stage, restore_outputs, stages_of
from objdet.runtime import forking
from objdet.runtime.calibration import calibration_images, stage_inputs
from objdet.runtime.engine import Engine
from objdet.runtime.fingerprint import fingerprint

# OpenVINO keeps kernels for each layer and input shape. Its own limit of 5,000 takes gigabytes.
_CACHED_KERNELS = 512


@cache
def import_quietly(module: str) -> Any:
    """OpenVINO and NNCF report their use, unless the module that does so cannot be imported."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_extra(module, "openvino", "the OpenVINO backend")


@contextmanager
def _keeping_signal_stack() -> Iterator[None]:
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
        self.request = _RUNTIME.compile(self)

    def forward(self, *inputs: Tensor) -> Any:
        ov = import_quietly("openvino")
        if self.request is None:
            self.request = _RUNTIME.compile(self)
        alive = []
        for index, (x, kind) in enumerate(zip(inputs, self.input_types, strict=True)):
            x = x.bfloat16().view(torch.int16) if kind == ov.Type.bf16 else x.float()
            alive.append(x.contiguous().numpy())
            self.request.set_input_tensor(index, ov.Tensor(alive[-1], ov.Shape([*x.shape]), kind))
        # Idle, they would spin on the cores that OpenVINO needs.
        forking.stop_openmp_workers()
        self.request.infer(share_outputs=True)
        outputs = tuple(
            torch.from_numpy(output.data.view(np.int16)).view(torch.bfloat16)
            if output.element_type == ov.Type.bf16
            else torch.from_numpy(output.data)
            for output in self.request.output_tensors
        )
        return restore_outputs(self.named_outputs, outputs)


class _Runtime:
    """Compiles stages, and undoes that before a fork, since OpenVINO's threads end no other way.

    A child that inherited them would run on one core, and hang when it drops a model or exits.
    """

    def __init__(self) -> None:
        self.stages: WeakSet[CompiledStage] = WeakSet()
        self.started = False
        # The process whose threads could not be ended, as the application uses OpenVINO too.
        self.owner_of_threads: int | None = None

    @_keeping_signal_stack()
    def compile(self, stage: CompiledStage) -> Any:
        """A request that runs the stage."""
        threads = torch.get_num_threads()
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if stage.bf16 else "f32",
            "INFERENCE_NUM_THREADS": threads,
            # Processes that each use part of a machine would all pin to the same part.
            "ENABLE_CPU_PINNING": threads == os.cpu_count(),
            "CPU_RUNTIME_CACHE_CAPACITY": _CACHED_KERNELS,
        }
        # No streams means the caller's thread. One stream of one thread swallows every error, a
        # failed allocation included, and leaves the outputs of the call before.
        core = import_quietly("openvino").Core()
        _, cores = core.get_property("CPU", "RANGE_FOR_STREAMS")
        if min(threads, cores) == 1 or self.owner_of_threads not in (None, os.getpid()):
            settings |= {"NUM_STREAMS": "0", "ENABLE_CPU_PINNING": False}
        self.stages.add(stage)
        self.started = True
        return core.compile_model(stage.model, "CPU", settings).create_infer_request()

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
            stage.request = None
        del core
        if ov.Core().get_property(flag):
            ov.Core().set_property({flag: before})
            self.owner_of_threads = self.owner_of_threads or os.getpid()


_RUNTIME = _Runtime()
forking.before_fork.append(_RUNTIME.stop)


def compile_stages(
    engine: Engine, parts: ModelParts, precision: str, calibration: str | os.PathLike[str] | None
) -> None:
    """Replace the stages of a plain engine's network. With `calibration`, quantise them to int8."""
    ov = import_quietly("openvino")
    photos = [] if calibration is None else calibration_images(calibration)
    identity = [fingerprint(parts), ov.get_version(), _code_digest()]
    identity += _libraries_behind(engine.network)
    identity += [hashlib.sha256(photo.read_bytes()).hexdigest() for photo in photos]
    folder = cache_dir() / "openvino" / hashlib.sha256("".join(identity).encode()).hexdigest()[:24]
    stages = stages_of(engine.network)

    models = _read(folder, list(stages))
    if models is None:
        models = {name: _convert(stage) for name, stage in stages.items()}
        if photos:
            for name, samples in stage_inputs(engine, photos).items():
                models[name] = _quantise(models[name], samples)
        _write(folder, models)
    for name, stage in stages.items():
        engine.network.set_submodule(name, CompiledStage(models[name], stage, precision))


class _Flattened(nn.Module):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.stage(*inputs)
        return tuple(chain(*outputs) if self.stage.named_outputs else outputs)


def _convert(stage: Stage) -> Any:
    example = tuple(torch.zeros(shape, dtype=torch.float32) for shape in stage.example_shapes())
    shapes = [list(shape) for shape in stage.input_shapes]
    # OpenVINO traces with torch.jit, which warns that it is deprecated.
    with warnings.catch_warnings(action="ignore"):
        return import_quietly("openvino").convert_model(
            _Flattened(stage), example_input=example, input=shapes
        )


@_keeping_signal_stack()
def _quantise(model: Any, samples: list[list[Tensor]]) -> Any:
    # NNCF shows its progress on standard output, which is for results.
    with redirect_stdout(sys.stderr):
        nncf = import_quietly("nncf")
        data = nncf.Dataset(samples, lambda inputs: [x.float().numpy() for x in inputs])
        return nncf.quantize(model, data, subset_size=len(samples))


def _read(folder: Path, names: list[str]) -> dict[str, Any] | None:
    core = import_quietly("openvino").Core()
    try:
        return {name: core.read_model(folder / f"{name}.xml") for name in names}
    except RuntimeError:
        return None


def _write(folder: Path, models: dict[str, Any]) -> None:
    """The folder appears whole or not at all. A cache that cannot be written only costs time."""
    ov = import_quietly("openvino")
    with suppress(OSError, RuntimeError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            fresh = Path(scratch, "fresh")
            fresh.mkdir()
            for name, model in models.items():
                ov.save_model(model, fresh / f"{name}.xml", compress_to_fp16=False)
            if folder.exists():
                folder.rename(Path(scratch, "unreadable"))
            fresh.rename(folder)


def _libraries_behind(network: nn.Module) -> list[str]:
    """The version of each library that has a module in the network, since that code is traced."""
    libraries = {type(module).__module__.partition(".")[0] for module in network.modules()}
    return [getattr(sys.modules[name], "__version__", "") for name in sorted(libraries)]


@cache
def _code_digest() -> str:
    """A converted model is stale once the code that was traced has changed."""
    package = Path(__file__).parent.parent
    sources = [path for part in ("models", "nn", "ops") for path in (package / part).rglob("*.py")]
    sources += [Path(__file__), Path(__file__).with_name("calibration.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
