"""Layers as single oneDNN calls on the CPU: weights packed once; bias, sum and activation fused.

These are the operators that torch.compile emits, without its time to compile.
"""

import platform
from collections.abc import Callable
from functools import lru_cache
from typing import cast

import torch
from torch import Tensor

from objdet.nn.layers import LEAKY_SLOPE, Affine, Conv

Fused = Callable[[Tensor, Tensor | None], Tensor]


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def supports(dtype: torch.dtype) -> bool:
    if not (is_x86() and torch.backends.mkldnn.is_available()):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def fuse(layer: Affine, dtype: torch.dtype) -> Fused:
    """The layer's whole forward in `dtype`, from its fp32 tensors."""
    return _FusedConv(layer, dtype) if isinstance(layer, Conv) else _fused_linear(layer, dtype)


class _FusedConv:
    def __init__(self, layer: Conv, dtype: torch.dtype) -> None:
        self.weight, self.bias = layer.weight, layer.bias.to(dtype)
        self.geometry = (
            *((n, n) for n in (layer.padding, layer.stride, layer.dilation)),
            layer.groups,
        )
        self.activation = layer.activation
        self.scalars = [LEAKY_SLOPE] if layer.activation == "leaky_relu" else []
        self.packed: dict[bytes, Tensor] = {}

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        ops = torch.ops.mkldnn
        x = x.contiguous(memory_format=torch.channels_last)
        arguments = (x, self._weight_for(x.shape), self.bias, *self.geometry)
        if residual is None:
            output = ops._convolution_pointwise(*arguments, self.activation, self.scalars, "")
        else:
            after = None if self.activation == "none" else self.activation
            add_into = ops._convolution_pointwise_.binary
            output = add_into(residual, *arguments, "add", None, after, [], None)
        return cast(Tensor, output)

    def _weight_for(self, shape: torch.Size) -> Tensor:
        """oneDNN's layout varies with the input's size, and the wrong one is slow to convert."""
        known = _layout_of(self.weight.shape, self.bias.dtype, self.geometry, shape)
        if not known or known[0] not in self.packed:
            plain = self.weight.to(self.bias.dtype, memory_format=torch.channels_last)
            packed = torch.ops.mkldnn._reorder_convolution_weight(plain, *self.geometry, shape)
            known[:] = [torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()]
            self.packed.setdefault(known[0], packed)
        return self.packed[known[0]]


@lru_cache(maxsize=8192)
def _layout_of(*_: object) -> list[bytes]:
    """A place for one kind of call's layout, which only packing reveals. Like layers share it."""
    return []


def _fused_linear(layer: Affine, dtype: torch.dtype) -> Fused:
    ops = torch.ops.mkldnn
    weight = ops._reorder_linear_weight(layer.weight.to(dtype), 1000)
    bias, activation = layer.bias.to(dtype), layer.activation

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        assert residual is None
        output: Tensor = ops._linear_pointwise(x, weight, bias, activation, [], "")
        return output

    return run
