"""What every backbone states about its outputs."""

from collections.abc import Sequence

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
