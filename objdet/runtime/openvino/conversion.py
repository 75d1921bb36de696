"""Converting a network's stages for OpenVINO, quantising them, and caching the result."""

import hashlib
import os
import sys
import tempfile
import warnings
from contextlib import redirect_stdout, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from objdet.checkpoints.parts import ModelParts
from objdet.files.cache import cache_dir
from objdet.files.digests import code_digest, file_digest
from objdet.nn.digest import tensors_digest
from objdet.nn.layers import Affine, Conv, Linear
from objdet.nn.stages import Stage, stages_of
from objdet.runtime.engine import Engine
from objdet.runtime.openvino.calibration import calibration_images, stage_inputs
from objdet.runtime.openvino.compiled import CompiledStage, import_quietly, keeping_signal_stack

# The share of a channel's range that SmoothQuant moves into the weights. With DINOv2's published
# weights, NNCF's own 0.95 leaves a third more error in the features.
_SMOOTHING = 0.65


def compile_stages(
    engine: Engine, parts: ModelParts, precision: str, calibration: str | os.PathLike[str] | None
) -> None:
    """Replace the stages of a plain engine's network. With `calibration`, quantise them to int8."""
    ov = import_quietly("openvino")
    photos = [] if calibration is None else calibration_images(calibration)
    identity = [parts.spec.model_dump_json(), tensors_digest(parts.weights), ov.get_version()]
    # A converted model is stale once the code that was traced has changed.
    identity += [code_digest("models", "nn", "ops", "runtime/openvino")]
    identity += _libraries_behind(engine.network)
    identity += map(file_digest, photos)
    folder = cache_dir() / "openvino" / hashlib.sha256("".join(identity).encode()).hexdigest()[:24]
    stages = stages_of(engine.network)

    models = _read(folder, list(stages))
    if models is None:
        models = {name: _convert(stage) for name, stage in stages.items()}
        if photos:
            for name, samples in stage_inputs(engine, photos).items():
                models[name] = _quantise(models[name], samples, stages[name])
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


@keeping_signal_stack()
def _quantise(model: Any, samples: list[list[Tensor]], stage: Stage) -> Any:
    # NNCF shows its progress on standard output, which is for results.
    with redirect_stdout(sys.stderr):
        nncf = import_quietly("nncf")
        data = nncf.Dataset(samples, lambda inputs: [x.float().numpy() for x in inputs])
        settings = {}
        if _is_mostly_linear(stage):
            # Norms and residual sums stay as they are, and SmoothQuant tames outlying channels.
            settings["model_type"] = nncf.ModelType.TRANSFORMER
            settings["advanced_parameters"] = nncf.AdvancedQuantizationParameters(
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=_SMOOTHING)
            )
        if stage.keeps_int8_peaks:
            # By default a range is symmetric, and ends at the mean of the photos' maxima.
            ranges = nncf.quantization.range_estimator.RangeEstimatorParametersSet
            settings["preset"] = nncf.QuantizationPreset.MIXED
            settings["advanced_parameters"] = nncf.AdvancedQuantizationParameters(
                activations_range_estimator_params=ranges.MINMAX
            )
        return nncf.quantize(model, data, subset_size=len(samples), **settings)


def _is_mostly_linear(stage: Stage) -> bool:
    def weights(kind: type[Affine]) -> int:
        return sum(layer.weight.numel() for layer in stage.modules() if isinstance(layer, kind))

    return weights(Linear) > weights(Conv)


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
