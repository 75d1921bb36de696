"""Running a network's stages with OpenVINO. Sizes stay dynamic, so no shape needs a compile."""

import hashlib
import os
import sys
import tempfile
import warnings
from contextlib import redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from objdet.cache import cache_dir
from objdet.checkpoints.parts import ModelParts
from objdet.errors import import_extra
from objdet.nn.layers import Layer, Stage, nchw, nhwc, stages_of
from objdet.runtime.calibration import calibration_images, stage_inputs
from objdet.runtime.engine import Engine
from objdet.runtime.fingerprint import fingerprint


@cache
def import_quietly(module: str) -> Any:
    """OpenVINO and NNCF report their use, unless the module that does so cannot be imported."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_extra(module, "openvino", "the OpenVINO backend")


class CompiledStage(nn.Module):
    """Stands in for a `Stage`. Its outputs are valid until its next call."""

    def __init__(self, model: Any, bf16: bool, takes_images: bool) -> None:
        super().__init__()
        ov = import_quietly("openvino")
        self.takes_images = takes_images
        self.bf16 = bf16
        if bf16:
            # Pyramid levels are large, and widening them would be most of their cost.
            ports = ov.preprocess.PrePostProcessor(model)
            for index, output in enumerate(model.outputs):
                if len(output.get_partial_shape()) == 4:
                    ports.output(index).tensor().set_element_type(ov.Type.bf16)
            if not takes_images and len(model.input(0).get_partial_shape()) == 4:
                ports.input(0).tensor().set_element_type(ov.Type.bf16)
            model = ports.build()
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            # Pinning would also bind the application's own thread to one core.
            "ENABLE_CPU_PINNING": False,
        }
        self.request = ov.Core().compile_model(model, "CPU", settings).create_infer_request()
        self.input_types = [port.get_element_type() for port in model.inputs]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        ov = import_quietly("openvino")
        held = []
        for x, kind in zip(inputs, self.input_types, strict=True):
            x = (nhwc(x) if self.takes_images else x).contiguous()
            x = x.bfloat16().view(torch.int16) if kind == ov.Type.bf16 else x.float()
            held.append(x.numpy())
            shared = ov.Tensor(held[-1], ov.Shape(list(x.shape)), kind)
            self.request.set_input_tensor(len(held) - 1, shared)
        self.request.infer(share_outputs=True)
        return tuple(
            torch.from_numpy(output.data.view(np.int16)).view(torch.bfloat16)
            if output.element_type == ov.Type.bf16
            else torch.from_numpy(output.data)
            for output in self.request.output_tensors
        )


class _FromNhwc(nn.Module):
    """Images lie in memory as NHWC, and OpenVINO takes only plain arrays."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, images: Tensor) -> Any:
        return self.stage(nchw(images))


def compile_stages(
    engine: Engine, parts: ModelParts, precision: str, calibration: str | os.PathLike[str] | None
) -> None:
    """Replace the stages of a plain engine's network. With `calibration`, quantise them to int8."""
    ov = import_quietly("openvino")
    photos = [] if calibration is None else calibration_images(calibration)
    identity = [fingerprint(parts), ov.get_version(), _code_digest()]
    identity += [hashlib.sha256(photo.read_bytes()).hexdigest() for photo in photos]
    folder = cache_dir() / "openvino" / hashlib.sha256("".join(identity).encode()).hexdigest()[:24]
    stages = stages_of(engine.network)

    models = _read(folder, list(stages))
    if models is None:
        models = {name: _convert(stage) for name, stage in stages.items()}
        if photos:
            for name, samples in stage_inputs(engine, photos).items():
                models[name] = _quantise(models[name], samples, _takes_images(stages[name]))
        _write(folder, models)
    for name, stage in stages.items():
        precise = all(layer.precise for layer in stage.modules() if isinstance(layer, Layer))
        compiled = CompiledStage(
            models[name], precision == "bf16" and not precise, _takes_images(stage)
        )
        engine.network.set_submodule(name, compiled)


def _takes_images(stage: Stage) -> bool:
    return len(stage.input_shapes[0]) == 4 and stage.input_shapes[0][1] == 3


def _convert(stage: Stage) -> Any:
    ov = import_quietly("openvino")
    module: nn.Module = stage
    shapes = [list(shape) for shape in stage.input_shapes]
    example = [torch.zeros(shape, dtype=torch.float32) for shape in stage.example_shapes()]
    if _takes_images(stage):
        module, example = _FromNhwc(stage), [nhwc(example[0]).contiguous()]
        shapes = [[shapes[0][axis] for axis in (0, 2, 3, 1)]]
    with warnings.catch_warnings():
        # OpenVINO traces with torch.jit, which warns that it is deprecated.
        warnings.simplefilter("ignore")
        return ov.convert_model(module.eval(), example_input=tuple(example), input=shapes)


def _quantise(model: Any, samples: list[list[Tensor]], takes_images: bool) -> Any:
    def arrays(inputs: list[Tensor]) -> list[Any]:
        return [(nhwc(x) if takes_images else x).float().numpy() for x in inputs]

    # NNCF shows its progress on standard output, which is for results.
    with redirect_stdout(sys.stderr):
        nncf = import_quietly("nncf")
        return nncf.quantize(model, nncf.Dataset(samples, arrays), subset_size=len(samples))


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


@cache
def _code_digest() -> str:
    """A converted model is stale once the code that was traced has changed."""
    package = Path(__file__).parent.parent
    sources = [path for part in ("models", "nn", "ops") for path in (package / part).glob("*.py")]
    sources += [Path(__file__), Path(__file__).with_name("calibration.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
