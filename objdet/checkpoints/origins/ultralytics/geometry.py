"""Checking that a graph's maps fit each other at any input size, before anything runs."""

from fractions import Fraction

from objdet.errors import CheckpointError
from objdet.specs import graph as specs

# Published models pool over 5 cells. A damaged file could ask for billions.
_WIDEST_KERNEL = 64


def output_strides(graph: specs.Graph) -> list[Fraction]:
    """For a graph on the image alone. An input's sides must be multiples of the largest."""
    strides = [Fraction(1)]
    for node in graph.nodes:
        first, *others = (strides[value] for value in node.reads)
        stride = first * _shrinkage(node)
        if stride.denominator > 1 or any(other != stride for other in others):
            raise CheckpointError("its layers give maps of sizes that do not fit each other")
        strides.append(stride)
    outputs = [strides[value] for value in graph.outputs]
    if any(max(outputs) % stride for stride in strides):
        raise CheckpointError("its layers give maps of sizes that its head's strides do not allow")
    return outputs


def _shrinkage(node: specs.AnyNode) -> Fraction:
    match node:
        case specs.Upsample():
            return Fraction(1, node.factor)
        case specs.MaxPool():
            kernel, stride, padding = node.kernel, node.stride, node.padding
        case specs.Convolve(conv=conv):
            kernel = conv.dilation * (conv.kernel - 1) + 1
            stride, padding = conv.stride, conv.padding
        case _:
            return Fraction(1)
    if kernel > _WIDEST_KERNEL or not 1 <= kernel - 2 * padding <= stride:
        raise CheckpointError(
            f"a layer has a kernel of {kernel}, a stride of {stride} and a padding of {padding}, "
            "which objdet does not run"
        )
    return Fraction(stride)
