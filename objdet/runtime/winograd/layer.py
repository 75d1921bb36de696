"""The convolution, and which layers and maps take it."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from objdet.nn.layers import Conv, nchw, nhwc
from objdet.ops.activations import add_and_activate
from objdet.runtime import heap, onednn
from objdet.runtime.winograd.tiles import Scheme, Strip, cut_strips, sums_for, transforms

# Larger tiles save more and round worse. These points round least for their count, and are
# symmetric, which leaves zeros to skip.
SCHEMES = {
    torch.float32: Scheme((0, 0.625, -0.625, 1.5, -1.5), fewest_channels=64),
    torch.bfloat16: Scheme((0, 1, -1), fewest_channels=128),
}
# Transformed weights are up to four times the size of the layer's own.
MAX_WEIGHT_BYTES = 400 * 2**20
# A strip's transformed tiles should stay in the cache, and yet repay reading the weights.
_STRIP_BYTES = 8 * 2**20
_FEWEST_STRIP_TILES, _MOST_STRIP_TILES = 96, 768
# On a smaller map, reading the larger weights or making three calls costs what is saved.
_FEWEST_TILES, _FEWEST_DIRECT_PRODUCTS = 16, 100_000_000
# A larger batch holds R-CNN's regions. In a smaller one, an image must round as it does alone.
_MOST_IMAGES = 64
# Tiles overhang a small map, and the transforms cost something too.
_MOST_OF_DIRECT_PRODUCTS = 0.6


def speed_up(layers: Iterable[Conv]) -> None:
    """Give this method to those fused layers that it suits, as far as the memory allows.

    The choice follows from shapes, and not from a timing, so that every run gives the same numbers.
    """
    allowance = MAX_WEIGHT_BYTES
    # Narrow layers run on large maps, so they gain most for each byte.
    for layer in sorted(filter(_suits, layers), key=lambda layer: layer.weight.numel()):
        if isinstance(layer.fused, onednn.FusedConv):
            products = SCHEMES[layer.bias.dtype].products
            allowance -= products * math.prod(layer.weight.shape[:2]) * layer.bias.element_size()
            if allowance >= 0:
                layer.fused = Winograd(layer.fused)


def _suits(layer: Conv) -> bool:
    outputs, inputs, kernel, _ = layer.weight.shape
    dtype = layer.bias.dtype
    # AMX multiplies bf16 so fast that the transforms would cost more than they save.
    if dtype not in SCHEMES or (dtype == torch.bfloat16 and onednn.has_amx()):
        return False
    geometry = kernel, layer.stride, layer.padding, layer.dilation, layer.groups
    return geometry == (3, 1, 1, 1, 1) and min(inputs, outputs) >= SCHEMES[dtype].fewest_channels


class Winograd:
    """Stands in for a layer's `direct` form, to which it leaves the smallest maps."""

    def __init__(self, direct: onednn.FusedConv) -> None:
        self.direct = direct
        dtype, weight = direct.bias.dtype, direct.weight
        self.scheme = scheme = SCHEMES[dtype]
        self.outputs, inputs = weight.shape[:2]
        _, of_weights, of_products = transforms(scheme)
        # What to add at each point, so that every pixel gains 1. The point 1 does that alone.
        ones = np.linalg.lstsq(of_products, np.ones(scheme.side), rcond=None)[0]
        if 1 in scheme.points:
            ones = np.eye(len(ones))[scheme.points.index(1)]
        bias = torch.from_numpy(np.kron(ones, ones)).float().outer(direct.bias.float()).flatten()

        def transformed() -> Tensor:
            both_axes = torch.from_numpy(np.kron(of_weights, of_weights)).float()
            return (both_axes @ weight.reshape(-1, 9).T).view(-1, inputs, 1, 1)

        shape = torch.Size([len(bias), inputs, 1, 1])
        self.multiply = onednn.Pointwise(shape, transformed, bias, dtype, scheme.products)
        tile_bytes = scheme.products * max(inputs, self.outputs) * dtype.itemsize
        self.strip_tiles = min(
            max(_STRIP_BYTES // tile_bytes, _FEWEST_STRIP_TILES), _MOST_STRIP_TILES
        )

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if not self.pays_on(x.shape):
            return self.direct(x, residual)
        batch, channels, height, width = x.shape
        pixels = nhwc(x).contiguous().view(-1, channels)
        addends = None if residual is None else nhwc(residual).reshape(-1, self.outputs)

        def convolve(start: int, strip: Strip) -> Tensor:
            evaluate, interpolate = sums_for(self.scheme, strip, x.dtype)
            values = evaluate(pixels[start - strip.above * width :])
            products = self.multiply(values.view(-1, self.scheme.products * channels))
            return interpolate(products.view(-1, self.outputs))

        strips = list(cut_strips(self.scheme.side, self.strip_tiles, batch, height, width))
        activation = self.direct.activation
        if len(strips) == 1:
            output = add_and_activate(convolve(*strips[0]), addends, activation)
        else:
            output = heap.empty((len(pixels), self.outputs), x.dtype)
            for start, strip in strips:
                part = convolve(start, strip)
                rows = slice(start, start + len(part))
                if addends is not None:
                    part += addends[rows]
                if activation == "relu":  # In the same pass as the copy.
                    torch.clamp(part, min=0, out=output[rows])
                else:
                    output[rows] = add_and_activate(part, None, activation)
        return nchw(output.view(batch, height, width, self.outputs))

    def pays_on(self, shape: torch.Size) -> bool:
        batch, channels, height, width = shape
        maps, side = batch if batch > _MOST_IMAGES else 1, self.scheme.side
        tiles, direct = math.ceil(height / side) * math.ceil(width / side), 9 * height * width
        return (
            tiles * self.scheme.products < _MOST_OF_DIRECT_PRODUCTS * direct
            and maps * tiles >= _FEWEST_TILES
            and maps * direct * channels * self.outputs >= _FEWEST_DIRECT_PRODUCTS
        )
