"""Layers as single oneDNN calls on the CPU: weights packed once; bias, sum and activation fused.

These are the operators that torch.compile emits, without its time to compile.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from objdet.nn.layers import LEAKY_SLOPE, Affine, Conv
from objdet.runtime.target import is_x86

Fused = Callable[[Tensor, Tensor | None], Tensor]


def supports(dtype: torch.dtype) -> bool:
    if not (is_x86() and torch.backends.mkldnn.is_available()):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def fuse(layer: Affine) -> Fused:
    """The layer's whole forward. It holds its own copy of the weight."""
    return _conv(layer) if isinstance(layer, Conv) else _linear(layer)


def _conv(layer: Conv) -> Fused:
    ops = torch.ops.mkldnn
    geometry = ([layer.padding] * 2, [layer.stride] * 2, [layer.dilation] * 2, layer.groups)
    # Without a size, oneDNN packs for a layout that it then has to undo in every call.
    typical_input = [1, layer.weight.shape[1] * layer.groups, 64, 64]
    weight = ops._reorder_convolution_weight(layer.weight, *geometry, typical_input)
    bias, activation = layer.bias, layer.activation
    scalars = [LEAKY_SLOPE] if activation == "leaky_relu" else []

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        if residual is None:
            output: Tensor = ops._convolution_pointwise(x, weight, bias, *geometry, activation, scalars, "")
        else:
            after = None if activation == "none" else activation
            output = ops._convolution_pointwise_.binary(
                residual, x, weight, bias, *geometry, "add", None, after, scalars, None
            )
        return output

    return run


def _linear(layer: Affine) -> Fused:
    ops = torch.ops.mkldnn
    weight = ops._reorder_linear_weight(layer.weight, 1000)
    bias, activation = layer.bias, layer.activation

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        assert residual is None
        output: Tensor = ops._linear_pointwise(x, weight, bias, activation, [], "")
        return output

    return run
