"""What objdet's own forwards for transformers' real-time detectors have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from objdet.models.detr import QueryHeads
from objdet.nn.stages import Stage
from objdet.ops.resize import Size

# A transformers config, as its JSON has it.
Config = dict[str, Any]


class Rewrite(nn.Module):
    """A network for one input size, whose queries start from the best cells of its feature maps.

    It computes only what a prediction reads. Coordinates and the queries' residual stream stay in
    fp32, whatever the layers run in.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.queries: int = config["num_queries"]

    def forward(self, images: Tensor) -> QueryHeads:
        scores, features = self.encode(images)
        return self.refine(features, scores.topk(self.queries).indices)

    def encode(self, images: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Each cell's score, [batch, cells], and whatever `refine` needs."""
        raise NotImplementedError

    def refine(self, features: Sequence[Tensor], cells: Tensor) -> QueryHeads:
        """The heads of the queries that start from the [batch, queries] `cells`."""
        raise NotImplementedError


class Twin(nn.Module):
    """Gives what each of transformers' modules does whose class's name ends in `twin_of`."""

    twin_of: ClassVar[str]


class FixedStage(Stage):
    """For one map of one size, so that a backend compiles it once, with every shape known."""

    def __init__(self, size: Size, channels: int = 3) -> None:
        super().__init__()
        self.input_shapes = [(1, *size, channels)]


def run_stage(stage: nn.Module, x: Tensor) -> Sequence[Tensor]:
    """On the CPU a batch runs image by image, which keeps each one's maps in the cache."""
    if len(x) == 1 or not x.is_cpu:
        outputs: Sequence[Tensor] = stage(x)
        return outputs
    # A compiled stage overwrites its outputs in its next call.
    images = [[output.clone() for output in stage(image)] for image in x.split(1)]
    return [torch.cat(outputs) for outputs in zip(*images, strict=True)]


def cell_boxes(levels: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """The box that each cell proposes, [cells, 4], and whether it is far enough from the edges.

    A box is its centre and its size, over the image's. Sizes double from level to level.
    """
    boxes = []
    for level, (rows, columns) in enumerate(levels):
        x, y = ((counting(side) + 0.5) / side for side in (columns, rows))
        centres = torch.cartesian_prod(y, x).flip(1)
        boxes.append(torch.cat([centres, torch.full_like(centres, 0.05 * 2**level)], dim=1))
    joined = torch.cat(boxes)
    return joined, ((joined > 0.01) & (joined < 0.99)).all(1)


def counting(stop: int) -> Tensor:
    return torch.arange(stop, dtype=torch.float32, device="cpu")
