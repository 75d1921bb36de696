"""The seam at which a backend takes over part of a network."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

# Sides to trace with: an image must outlast five halvings, and a feature map need not.
_IMAGE_SIDE, _MAP_SIDE = 64, 8
# R-CNN's heads see hundreds of regions an image, and the best few are as telling.
CALIBRATED_REGIONS = 32


class Stage(nn.Module):
    """A dense part of a network, which a backend may compile and replace as a whole.

    It maps tensors to a tuple of tensors, or to `named_outputs`: a named tuple whose fields each
    hold one map for every level. Maps are NHWC on both sides. `input_shapes` has -1 for each size
    that varies. Only a `quantisable` stage may run in int8, and only a `replayable` one as a CUDA
    graph. One that `has_few_shapes` is worth compiling for each. One that `keeps_int8_peaks`
    is quantised over its activations' whole range, since its rare high values are its detections.
    """

    input_shapes: Sequence[Sequence[int]] = [(-1, -1, -1, 3)]
    named_outputs: ClassVar[Any] = None
    quantisable = True
    replayable = True
    has_few_shapes = False
    keeps_int8_peaks = False
    # The magnitude that its layers reach on noise, if a run has already shown it.
    largest_activation: float | None = None

    def example_shapes(self) -> list[list[int]]:
        """Sizes that it can be traced with."""
        return [
            [1, *(free if side < 0 else side for side in shape[1:])]
            for shape in self.input_shapes
            for free in [_IMAGE_SIDE if shape[-1] == 3 else _MAP_SIDE]
        ]

    def calibration_sample(self, x: Tensor) -> Tensor:
        """The part of an input that is kept for setting int8 ranges."""
        return x[:CALIBRATED_REGIONS]


def stages_of(network: nn.Module) -> dict[str, Stage]:
    return {name: stage for name, stage in network.named_modules() if isinstance(stage, Stage)}


def restore_outputs(named_outputs: Any, tensors: tuple[Tensor, ...]) -> Any:
    """A stage's output from its tensors in a row, which is how backends return them."""
    if named_outputs is None:
        return tensors
    levels = len(tensors) // len(named_outputs._fields)
    return named_outputs(
        *(list(tensors[at : at + levels]) for at in range(0, len(tensors), levels))
    )
