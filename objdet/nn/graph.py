"""Runs a network that a `specs.Graph` writes out."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.nn.layers import Conv, nchw, nhwc
from objdet.specs import graph as specs


def build_conv(spec: specs.Convolution, precise: bool = False) -> Conv:
    return Conv(
        spec.inputs,
        spec.outputs,
        spec.kernel,
        spec.activation,
        stride=spec.stride,
        padding=spec.padding,
        dilation=spec.dilation,
        groups=spec.groups,
        precise=precise,
    )


class GraphNetwork(nn.Module):
    """From NCHW maps to a list of NCHW maps. `convs` holds the weights, in the nodes' order.

    The values in `logits` get a channel for each of the `classes` that the model reports.
    """

    def __init__(self, spec: specs.Graph, logits: Collection[int] = (), classes: int = 0) -> None:
        super().__init__()
        self.outputs = spec.outputs
        self.convs = nn.ModuleList()
        last_reader = {value: n for n, node in enumerate(spec.nodes) for value in node.reads}
        self.steps: list[tuple[Callable[..., Tensor], tuple[int, ...], list[int]]] = []
        for number, node in enumerate(spec.nodes):
            if isinstance(node, specs.Convolve) and len(spec.inputs) + number in logits:
                self.convs.append(build_conv(node.conv.replace(outputs=classes)).per_class())
            elif isinstance(node, specs.Convolve):
                self.convs.append(build_conv(node.conv))
            operation = self.convs[-1] if isinstance(node, specs.Convolve) else _operation(node)
            finished = [v for v in node.reads if last_reader[v] == number and v not in spec.outputs]
            self.steps.append((operation, node.reads, finished))

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        values = dict(enumerate(inputs))
        for number, (operation, reads, finished) in enumerate(self.steps, len(inputs)):
            values[number] = operation(*[values[value] for value in reads])
            # Freed at once, so that the next map takes memory that is still in the cache.
            for value in finished:
                values.pop(value, None)
        return [values[value] for value in self.outputs]


def _operation(node: specs.AnyNode) -> Callable[..., Tensor]:
    match node:
        case specs.Add():
            return Tensor.add_
        case specs.Join():
            return _join
        case specs.AppendOnes():
            return partial(_append_ones, channels=node.channels)
        case specs.MaxPool():
            return partial(
                F.max_pool2d, kernel_size=node.kernel, stride=node.stride, padding=node.padding
            )
        case specs.Upsample():
            return partial(F.interpolate, scale_factor=float(node.factor))
        case specs.Attend():
            return partial(_attend, heads=node.heads, scale=node.scale)
    raise AssertionError(node)


def _join(*maps: Tensor) -> Tensor:
    return torch.cat(maps, dim=1)


def _append_ones(x: Tensor, channels: int) -> Tensor:
    return _join(x, torch.ones_like(x[:, :channels]))


def _attend(queries_and_keys: Tensor, values: Tensor, heads: int, scale: float) -> Tensor:
    def by_head(x: Tensor) -> Tensor:
        return torch.unflatten(nhwc(x).flatten(1, 2), 2, (heads, -1)).transpose(1, 2)

    queries, keys = map(by_head, queries_and_keys.chunk(2, dim=1))
    weights = (queries @ keys.transpose(2, 3) * scale).softmax(-1)
    attended = (weights @ by_head(values)).transpose(1, 2)
    return nchw(attended.reshape(nhwc(values).shape))
