"""Layers as single oneDNN calls on the CPU: weights packed once; bias, sum and activation fused.

These are the operators that torch.compile emits, without its time to compile. They are private to
PyTorch, so no other module calls them, and this one only after `supports` has tried them.
"""

import logging
import math
import platform
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from objdet.nn.layers import Affine, Conv, Linear, nchw, nhwc
from objdet.ops.activations import ACTIVATIONS, Activation
from objdet.runtime import heap

Fused = Callable[[Tensor, Tensor | None], Tensor]

# No layer has been seen to need more. Past it, oneDNN converts a weight on each call.
_MAX_LAYOUTS = 4
# The only activations that PyTorch lets oneDNN apply after adding a residual.
_AFTER_A_SUM: tuple[Activation, ...] = ("none", "relu")
_RECENT_SHAPES = 16


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def has_amx() -> bool:
    return bool(getattr(torch.cpu, "_is_amx_tile_supported", bool)())


@cache
def supports(dtype: torch.dtype) -> bool:
    """Whether this CPU and this PyTorch run fused layers in `dtype`, and get them right."""
    if dtype not in (torch.float32, torch.bfloat16):
        return False
    if not (is_x86() and torch.backends.mkldnn.is_available()):
        return False
    try:
        # This also respects a cap that ONEDNN_MAX_CPU_ISA sets.
        if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return False
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            _try_operators(dtype)
    except Exception as error:  # A missing operator and a changed one raise different things.
        logging.getLogger("objdet").warning(
            "oneDNN's fused layers do not work in torch %s, so objdet uses slower plain ones: %s",
            torch.__version__,
            error,
        )
        return False
    return True


def _try_operators(dtype: torch.dtype) -> None:
    """Make each kind of call once, on small integers, whose sums are exact."""

    def integers(*shape: int) -> Tensor:
        count = torch.Size(shape).numel()
        return (torch.arange(count, device="cpu") % 7 - 3).view(shape).float()

    maps = integers(1, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    cases: list[tuple[Affine, Tensor, Tensor | None]] = [
        (Linear(4, 4, "relu"), integers(2, 4), None),
        *((Conv(4, 4, 1, activation), maps, None) for activation in get_args(Activation)),
        *((Conv(4, 4, 1, activation), maps, maps) for activation in _AFTER_A_SUM),
    ]
    for layer, x, residual in cases:
        layer.weight, layer.bias = integers(*layer.weight.shape), integers(4)
        addend = None if residual is None else residual.to(dtype, copy=True)
        actual = fuse(layer, dtype)(x.to(dtype), addend)
        if not torch.allclose(actual.float(), layer(x, residual), rtol=0.01, atol=1e-3):
            raise RuntimeError("a test layer gave a wrong answer")
    rows, weights, bias = integers(5, 4), integers(2, 3, 2), integers(6)
    expected = (
        torch.einsum("rgi,goi->rgo", rows.view(5, 2, 2), weights).flatten(1) + bias
    ).sigmoid()
    actual = grouped_product(rows.to(dtype), weights.to(dtype), bias.to(dtype), "sigmoid")
    if not torch.allclose(actual.float(), expected, rtol=0.01, atol=0):
        raise RuntimeError("a test product gave a wrong answer")


def fuse(layer: Affine, dtype: torch.dtype, keep_nan: bool = False) -> Fused:
    """The layer's whole forward in `dtype`, from its fp32 tensors.

    oneDNN's ReLU turns NaN into 0. With `keep_nan`, PyTorch's follows as a pass of its own.
    """
    rule = ACTIVATIONS[layer.activation]
    apart = rule.onednn_name is None or (keep_nan and layer.activation != "none")
    activation: Activation = "none" if apart else layer.activation
    fused: Fused = (
        FusedConv(layer, dtype, activation)
        if isinstance(layer, Conv)
        else _fused_linear(layer, dtype, activation)
    )
    return (lambda x, residual: rule.apply(fused(x, residual))) if apart else fused


class _Geometry(NamedTuple):
    padding: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


class _PackedWeight:
    """oneDNN picks a weight layout for each input shape, and the wrong one is slow to convert."""

    def __init__(
        self, shape: torch.Size, make: Callable[[], Tensor], dtype: torch.dtype, geometry: _Geometry
    ) -> None:
        self.kind, self.make = (shape, dtype, geometry), make
        self.by_layout: dict[bytes, Tensor] = {}

    def for_input(self, shape: torch.Size) -> Tensor:
        layout = _layout_of(*self.kind, shape)
        if layout not in self.by_layout:
            if len(self.by_layout) >= _MAX_LAYOUTS:
                return next(iter(self.by_layout.values()))
            _, dtype, geometry = self.kind
            weight = self.make().to(dtype, memory_format=torch.channels_last)
            self.by_layout[layout] = _pack(weight, geometry, shape)
        return self.by_layout[layout]


class Pointwise:
    """A grouped 1 x 1 convolution of [pixels, channels]. Its weight is made when first needed."""

    def __init__(
        self,
        shape: torch.Size,
        make_weight: Callable[[], Tensor],
        bias: Tensor,
        dtype: torch.dtype,
        groups: int,
    ) -> None:
        self.geometry, self.bias = _pointwise(groups), bias.to(dtype)
        self.packed = _PackedWeight(shape, make_weight, dtype, self.geometry)

    def __call__(self, pixels: Tensor) -> Tensor:
        x = nchw(pixels[None, None])
        return _multiply(x, self.packed.for_input(x.shape), self.bias, self.geometry, "none")


def grouped_product(
    rows: Tensor, weights: Tensor, bias: Tensor | None, then: Literal["none", "sigmoid"] = "none"
) -> Tensor:
    """[rows, groups * inputs] by [groups, outputs, inputs] weights that are used only once."""
    x, weight = nchw(rows[None, None]), weights.flatten(0, 1)[..., None, None]
    return _multiply(x, weight, bias, _pointwise(len(weights)), then)


def _pointwise(groups: int) -> _Geometry:
    return _Geometry((0, 0), (1, 1), (1, 1), groups)


def _multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry, then: str
) -> Tensor:
    """From a map of one row to [pixels, channels]."""
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return nhwc(convolve(x, weight, bias, *geometry, then, (), ""))[0, 0]


class _Call(NamedTuple):
    """What a layer needs for one input shape. On small maps, working it out again would show."""

    arguments: tuple[object, ...]
    activation: tuple[object, ...]
    output_sides: tuple[int, ...]
    is_large: bool


class FusedConv:
    def __init__(self, layer: Conv, dtype: torch.dtype, activation: Activation) -> None:
        weight = layer.weight
        self.weight, self.bias = weight, layer.bias.to(dtype)
        padding, stride, dilation = ((n, n) for n in (layer.padding, layer.stride, layer.dilation))
        self.geometry = _Geometry(padding, stride, dilation, layer.groups)
        self.activation = activation
        self.packed = _PackedWeight(weight.shape, lambda: weight, dtype, self.geometry)
        self.recent: dict[torch.Size, _Call] = {}

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        call = self.recent.get(x.shape)
        # Yet another new shape, after many.
        is_churning = call is None and len(self.recent) >= _RECENT_SHAPES
        if is_churning:
            heap.note_fragmentation()
        arguments, after, output_sides, is_large = call or self._prepare(x.shape)
        if residual is None and (is_large or is_churning) and self.activation in _AFTER_A_SUM:
            # Adding to zeros costs 3%, and PyTorch's own memory would cost more.
            residual = nchw(heap.empty(output_sides, self.bias.dtype).zero_())
        if residual is None:
            output: Tensor = torch.ops.mkldnn._convolution_pointwise.default(x, *arguments, *after)
            return output
        relu = "relu" if self.activation == "relu" else None
        add_into = torch.ops.mkldnn._convolution_pointwise_.binary
        total: Tensor = add_into(residual, x, *arguments, "add", None, relu, [], None)
        is_done = self.activation in _AFTER_A_SUM
        return total if is_done else ACTIVATIONS[self.activation].apply(total)

    def _prepare(self, shape: torch.Size) -> _Call:
        (padding, _), (stride, _), (dilation, _), _ = self.geometry
        reach = dilation * (self.weight.shape[2] - 1) + 1
        rows, columns = ((side + 2 * padding - reach) // stride + 1 for side in shape[2:])
        sides = shape[0], rows, columns, len(self.bias)
        call = _Call(
            (self.packed.for_input(shape), self.bias, *self.geometry),
            ACTIVATIONS[self.activation][1:],
            sides,
            math.prod(sides) * self.bias.element_size() >= heap.LARGE_BYTES,
        )
        # Replaced whole, since other threads may be reading it.
        self.recent = dict([*self.recent.items(), (shape, call)][-_RECENT_SHAPES:])
        return call


def _pack(weight: Tensor, geometry: _Geometry, input_shape: torch.Size) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)
    return packed


@lru_cache(maxsize=8192)
def _layout_of(
    weight_shape: torch.Size, dtype: torch.dtype, geometry: _Geometry, input_shape: torch.Size
) -> bytes:
    """A name for the weight layout that oneDNN picks for an input. Only packing reveals it."""
    blank = torch.empty(weight_shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)
    descriptor = torch.ops.mkldnn._get_mkldnn_serialized_md(_pack(blank, geometry, input_shape))
    # Its 32-bit fields are padded to 64 bits with garbage, which would make equal layouts differ.
    words = np.frombuffer(descriptor.numpy(), np.int32, count=len(descriptor) // 4)
    return words[::2].tobytes()


def _fused_linear(layer: Affine, dtype: torch.dtype, activation: Activation) -> Fused:
    ops = torch.ops.mkldnn
    weight = ops._reorder_linear_weight(layer.weight.to(dtype), 1000)
    bias, rule = layer.bias.to(dtype), ACTIVATIONS[activation]

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        assert residual is None
        output: Tensor = ops._linear_pointwise(x, weight, bias, *rule[1:])
        return output

    return run
