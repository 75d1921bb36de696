"""A network written out operation by operation, for families whose files describe their layers.

Values are maps, numbered from 0: first the graph's inputs, then the result of each node.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from objdet.specs.base import Activation, Spec


class Convolution(Spec):
    inputs: PositiveInt
    outputs: PositiveInt
    kernel: PositiveInt = 1
    stride: PositiveInt = 1
    padding: NonNegativeInt = 0
    dilation: PositiveInt = 1
    groups: PositiveInt = 1
    activation: Activation = "none"

    @property
    def keeps_cells(self) -> bool:
        """Whether it is an ordinary 1 x 1 or 3 x 3 convolution that keeps a map's size."""
        geometry = self.stride, self.dilation, self.groups, self.padding
        return self.kernel in (1, 3) and geometry == (1, 1, 1, self.kernel // 2)


class Node(Spec):
    reads: tuple[NonNegativeInt, ...]


class Convolve(Node):
    """A second value, if it reads one, is added before the activation, and is used up."""

    kind: Literal["convolve"] = "convolve"
    conv: Convolution


class Add(Node):
    """Adds the second value to the first, which is used up."""

    kind: Literal["add"] = "add"


class Join(Node):
    """Concatenates channels."""

    kind: Literal["join"] = "join"


class AppendOnes(Node):
    """Adds `channels` that are 1 everywhere."""

    kind: Literal["append_ones"] = "append_ones"
    channels: PositiveInt


class MaxPool(Node):
    kind: Literal["max_pool"] = "max_pool"
    kernel: PositiveInt
    stride: PositiveInt
    padding: NonNegativeInt


class Upsample(Node):
    """By nearest neighbour."""

    kind: Literal["upsample"] = "upsample"
    factor: PositiveInt


class Attend(Node):
    """Attention among all cells. It reads queries then keys as one map, and values as another."""

    kind: Literal["attend"] = "attend"
    heads: PositiveInt
    scale: PositiveFloat


AnyNode = Convolve | Add | Join | AppendOnes | MaxPool | Upsample | Attend


class Graph(Spec):
    """`inputs` has each input's channel count, and `outputs` the values to return."""

    inputs: tuple[PositiveInt, ...]
    nodes: tuple[Annotated[AnyNode, Field(discriminator="kind")], ...]
    outputs: tuple[NonNegativeInt, ...]

    @model_validator(mode="after")
    def _reads_only_earlier_values(self) -> Self:
        readers = [*(node.reads for node in self.nodes), self.outputs]
        for count, reads in enumerate(readers, len(self.inputs)):
            if not reads or max(reads) >= count:
                raise ValueError("a node reads a value that does not exist yet")
        return self
