"""What every backbone states about its outputs."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

STAGE_STRIDES = (4, 8, 16, 32)


class Backbone(nn.Module):
    """From normalised NCHW images to a list of NCHW maps, finest first.

    `channels` and `strides` describe those that it returns, which start at `first_stage`.
    """

    def __init__(self, channels: Sequence[int], strides: Sequence[int], first_stage: int) -> None:
        super().__init__()
        self.first_stage = first_stage
        self.channels, self.strides = tuple(channels[first_stage:]), tuple(strides[first_stage:])

    def forward(self, images: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def run_stages(self, x: Tensor, stages: Iterable[nn.Module]) -> list[Tensor]:
        """Each stage reads the last one's map."""
        outputs = []
        for index, stage in enumerate(stages):
            x = stage(x)
            if index >= self.first_stage:
                outputs.append(x)
        return outputs
