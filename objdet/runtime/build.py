"""From a model's parts to an engine that is tuned for its target."""

import logging
import threading

import torch
from torch import nn

from objdet.checkpoints.parts import ModelParts
from objdet.models import build_network
from objdet.models.base import Network
from objdet.nn.layers import Affine, Conv, Layer
from objdet.nn.stages import stages_of
from objdet.runtime import attention, onednn, openmp, winograd
from objdet.runtime.cpu import CpuEngine
from objdet.runtime.engine import Engine
from objdet.runtime.forking import no_fork
from objdet.runtime.overflow import may_overflow
from objdet.runtime.target import DTYPES, Target, native_precision

_SMALL_NETWORKS_WEIGHTS, _SMALL_NETWORKS_BATCH = 13_000_000, 4


def plain_engine(parts: ModelParts, device: str = "cpu") -> Engine:
    """The network as written: fp32, nothing fused. Every other engine must agree with it."""
    network = build_network(parts.spec)
    network.load(parts.weights)
    kind = CpuEngine if torch.device(device).type == "cpu" else Engine
    return kind(network.to(device).eval(), parts.spec.preprocess, torch.device(device))


@no_fork()
def build_engine(parts: ModelParts, target: Target) -> Engine:
    """`target` must be settled."""
    engine = plain_engine(parts, target.device)
    network, device = engine.network, engine.device
    precision = native_precision(device) if target.precision == "int8" else target.precision
    dtype = DTYPES[precision]
    # The CPU's fused ReLU and OpenVINO's pooling turn NaN into a number; plain layers pass it on.
    fusable = device.type == "cpu" and not may_overflow(network)
    if device.type == "cpu" and not fusable:
        logging.getLogger("objdet").warning(
            "%s has weights or activations far larger than a sound model's, so objdet runs it on "
            "plain PyTorch layers, which do not hide an overflow",
            parts.name,
        )
    if fusable and target.backend == "openvino":
        from objdet.runtime.openvino import compile_stages

        compile_stages(engine, parts, precision, target.calibration)
        if isinstance(engine, CpuEngine) and network.has_light_decoder:
            engine.threading = openmp.without_workers
        # Its outputs are views of buffers that the next run overwrites.
        engine.lock = threading.Lock()

    probed = {layer for stage in stages_of(network).values() for layer in stage.modules()}
    for layer in network.modules():
        if not isinstance(layer, Layer):
            continue
        own = torch.float32 if layer.precise else dtype
        if fusable and isinstance(layer, Affine) and layer.fusable and onednn.supports(own):
            layer.fused = onednn.fuse(layer, own, keep_nan=layer not in probed)
            layer.weight = layer.weight.to("meta")
        _narrow(layer, own)
    winograd.speed_up(layer for layer in network.modules() if isinstance(layer, Conv))
    if fusable:
        attention.speed_up(network, dtype)
    if network.takes_bytes and device.type == "cpu":
        engine.input_dtype = dtype
    if device.type == "cpu" and target.backend == "torch" and _is_small(network):
        engine.batch_size = _SMALL_NETWORKS_BATCH
    if device.type != "cuda":
        return engine

    from objdet.runtime.cuda import CudaEngine

    return CudaEngine(network, parts.spec.preprocess, device, dtype)


def _is_small(network: Network) -> bool:
    """Whether PyTorch's 30 microseconds a layer are much of its time, which a batch then shares."""
    weights = sum(tensor.numel() for tensor in network.buffers())
    return network.has_light_decoder and weights < _SMALL_NETWORKS_WEIGHTS


def _narrow(layer: nn.Module, dtype: torch.dtype) -> None:
    for name, tensor in layer.named_buffers(recurse=False):
        layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        setattr(layer, name, tensor.to(dtype, memory_format=layout))
