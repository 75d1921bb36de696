"""From a model's parts to an engine that is tuned for its target."""

import threading

import torch
from torch import nn

from objdet.checkpoints.parts import ModelParts
from objdet.models import build_network
from objdet.nn.layers import Affine, Layer
from objdet.runtime import onednn
from objdet.runtime.engine import Engine
from objdet.runtime.target import DTYPES, Target, native_precision


def plain_engine(parts: ModelParts, device: str = "cpu") -> Engine:
    """The network as written: fp32, nothing fused. Every other engine must agree with it."""
    network = build_network(parts.spec)
    network.load(parts.weights)
    return Engine(network.to(device).eval(), parts.spec.preprocess, torch.device(device))


def build_engine(parts: ModelParts, target: Target) -> Engine:
    """`target` must be settled."""
    engine = plain_engine(parts, target.device)
    network, device = engine.network, engine.device
    precision = native_precision(device) if target.precision == "int8" else target.precision
    dtype = DTYPES[precision]
    if target.backend == "openvino":
        from objdet.runtime.openvino import compile_stages

        compile_stages(engine, parts, precision, target.calibration)
        # Its outputs are views of buffers that the next run overwrites.
        engine.lock = threading.Lock()

    for layer in network.modules():
        if not isinstance(layer, Layer):
            continue
        own = torch.float32 if layer.precise else dtype
        fusable = device.type == "cpu" and onednn.supports(own)
        if fusable and isinstance(layer, Affine) and not layer.exposed:
            layer.fused = onednn.fuse(layer, own)
            layer.weight = layer.weight.to("meta")
        _narrow(layer, own)
    if device.type != "cuda":
        return engine

    from objdet.runtime.cuda import CudaEngine

    return CudaEngine(network, parts.spec.preprocess, device, dtype)


def _narrow(layer: nn.Module, dtype: torch.dtype) -> None:
    for name, tensor in layer.named_buffers(recurse=False):
        layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        setattr(layer, name, tensor.to(dtype, memory_format=layout))
