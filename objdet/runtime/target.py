"""Choosing the device, the precision and the backend."""

import logging
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Literal, get_args

import torch

from objdet.errors import ObjdetError, unknown_name
from objdet.runtime import onednn
from objdet.specs import ModelSpec

Precision = Literal["auto", "fp32", "fp16", "bf16", "int8"]
Backend = Literal["auto", "torch", "openvino"]

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Target:
    """Where and how a model runs, as asked for or, after `settle`, as chosen."""

    device: str = "auto"
    precision: Precision = "auto"
    backend: Backend = "auto"
    calibration: str | PathLike[str] | None = None

    def settle(self, spec: ModelSpec | None = None) -> "Target":
        """Replace each `auto` by what suits this machine and model; refuse what cannot run."""
        for kind, value, known in [
            ("precision", self.precision, get_args(Precision)),
            ("backend", self.backend, get_args(Backend)),
        ]:
            if value not in known:
                raise unknown_name(kind, str(value), known)
        int8 = self.precision == "int8"
        if int8 != (self.calibration is not None):
            raise ObjdetError('precision="int8" and calibration=FOLDER go together')
        if self.calibration is not None and not Path(self.calibration).is_dir():
            raise ObjdetError(f"the calibration folder {self.calibration} does not exist")
        if int8 and self.backend == "torch":
            raise ObjdetError('precision="int8" needs backend="openvino"')

        needs_openvino = int8 or self.backend == "openvino"
        device = _device("cpu" if needs_openvino and self.device == "auto" else self.device)
        precision = native_precision(device) if self.precision == "auto" else self.precision
        openvino_fits = device.type == "cpu" and precision in ("fp32", "int8", _cpu_precision())
        if needs_openvino and not openvino_fits:
            raise ObjdetError(
                f"OpenVINO runs on the CPU, in fp32, int8 or native bf16, not on {device} "
                f"in {precision}"
            )
        openvino = needs_openvino
        if self.backend == "auto" and openvino_fits and spec is not None:
            # It was measured on x86 alone.
            is_at_hand = onednn.is_x86() and find_spec("openvino") is not None
            openvino |= is_at_hand and spec.network.suits_openvino(precision == "fp32")
        return Target(str(device), precision, "openvino" if openvino else "torch", self.calibration)


def native_precision(device: torch.device) -> Precision:
    """16 bits where the hardware has them. On a GPU fp16, which keeps three more bits than bf16."""
    if device.type == "cuda":
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    return _cpu_precision() if device.type == "cpu" else "fp32"


def _cpu_precision() -> Precision:
    # oneDNN also emulates bf16, slowly, so the instructions must be there too.
    is_native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
    return "bf16" if is_native() and onednn.supports(torch.bfloat16) else "fp32"


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cuda" and (problem := _unsupported_card(torch.cuda.current_device())):
            _warn_once(f"objdet runs on the CPU: {problem}")
            name = "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise ObjdetError(f"unknown device {name!r}; use auto, cpu, cuda, cuda:N or mps")
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if device.type == "cuda" else torch.mps.device_count()
    if (device.index or 0) >= count:
        raise ObjdetError(
            f"the device {name!r} is not there: torch sees {count} of the type {device.type}"
        )
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if device.type == "cuda" and (problem := _unsupported_card(device.index)):
        raise ObjdetError(f"the device {name!r} cannot be used: {problem}")
    return device


def _unsupported_card(index: int) -> str | None:
    """Why this build of torch cannot run on a GPU that it sees, if so."""
    major, minor = card = torch.cuda.get_device_capability(index)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code serves later cards of its generation; the driver compiles PTX for any later one.
    if not builds or any(
        card >= (int(first), int(second)) and (kind == "compute" or int(first) == major)
        for kind, first, second in builds
    ):
        return None
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)} "
        f"(compute capability {major}.{minor}); pytorch.org has builds for other cards"
    )


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("objdet").warning(message)
