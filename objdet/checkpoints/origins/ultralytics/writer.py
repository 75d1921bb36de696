"""Writing a graph, with joins and enlargements put off in case they need never be done."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from objdet.checkpoints.origins.ultralytics.convolutions import Filters
from objdet.errors import CheckpointError
from objdet.specs import graph as specs

# The largest published model has about 600. A damaged file can describe billions.
_MAX_NODES = 10_000


class Part(NamedTuple):
    """A value of the graph, which is yet to be enlarged `zoom` times."""

    value: int
    channels: int
    zoom: int = 1


# The channels of these parts, side by side.
Map = tuple[Part, ...]


def channels_of(x: Map) -> int:
    return sum(part.channels for part in x)


class GraphWriter:
    def __init__(self, inputs: Sequence[int]) -> None:
        self.channels = tuple(inputs)
        self.inputs: list[Map] = [(Part(*numbered),) for numbered in enumerate(inputs)]
        self.nodes: list[specs.AnyNode] = []
        self.filters: list[Filters] = []
        self._values: dict[Map, int] = {}

    def finish(self, outputs: Sequence[Map], path: str) -> tuple[specs.Graph, dict[str, Tensor]]:
        """The graph, and its tensors for a `GraphNetwork` at that module path."""
        values = tuple(self.value_of(x) for x in outputs)
        graph = specs.Graph(inputs=self.channels, nodes=tuple(self.nodes), outputs=values)
        names = [f"{path}.convs.{number}" for number in range(len(self.filters))]
        return graph, tensors_of(names, self.filters)

    def write(self, node: specs.AnyNode, channels: int) -> Map:
        if len(self.nodes) >= _MAX_NODES:
            raise CheckpointError(f"it has more than {_MAX_NODES} layers")
        self.nodes.append(node)
        return (Part(len(self.inputs) + len(self.nodes) - 1, channels),)

    def value_of(self, x: Map) -> int:
        """Carry out the joins and enlargements, once."""
        if x not in self._values:
            value, channels, zoom = x[0]
            if len(x) > 1:
                reads = tuple(self.value_of((part,)) for part in x)
                value = self.write(specs.Join(reads=reads), channels_of(x))[0].value
            elif zoom > 1:
                value = self.write(specs.Upsample(reads=(value,), factor=zoom), channels)[0].value
            self._values[x] = value
        return self._values[x]

    def convolve(self, x: Map, filters: Filters) -> Map:
        spec, first = filters.spec, x[0]
        if channels_of(x) != spec.inputs:
            raise CheckpointError(
                f"a convolution for {spec.inputs} channels is given {channels_of(x)}"
            )
        is_pointwise = (spec.kernel, spec.stride, spec.padding, spec.groups) == (1, 1, 0, 1)
        reads: tuple[int, ...] = ()
        if is_pointwise and len(x) > 1 and first.zoom > 1:
            # The first part's share of the sum is computed before enlarging, on fewer cells.
            share = filters.for_inputs(slice(first.channels)).linear_part()
            (coarse,) = self.convolve((first._replace(zoom=1),), share)
            reads = (self.value_of((coarse._replace(zoom=first.zoom),)),)
            x, filters = x[1:], filters.for_inputs(slice(first.channels, None))
        node = specs.Convolve(reads=(self.value_of(x), *reads), conv=filters.spec)
        self.filters.append(filters)
        return self.write(node, spec.outputs)

    def add(self, fresh: Map, other: Map) -> Map:
        """`fresh` is overwritten, so it must be the value that was written last."""
        is_fresh = fresh == (Part(len(self.inputs) + len(self.nodes) - 1, channels_of(other)),)
        if not is_fresh or fresh == other:
            raise CheckpointError("a residual block's branch does not fit its input")
        return self.write(
            specs.Add(reads=(fresh[0].value, self.value_of(other))), fresh[0].channels
        )


def tensors_of(names: Sequence[str], filters: Sequence[Filters]) -> dict[str, Tensor]:
    return {
        f"{name}.{part}": tensor.contiguous()
        for name, (_, weight, bias) in zip(names, filters, strict=True)
        for part, tensor in (("weight", weight), ("bias", bias))
    }
