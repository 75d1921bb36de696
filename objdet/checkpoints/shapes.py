"""Reading an architecture off the tensors, for origins whose files carry no config."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

from objdet.errors import CheckpointError
from objdet.specs import Anchors, Norm, ResNet

RESNET_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
BASIC_RESNETS = (18, 34)


def shape(tensors: Mapping[str, Tensor], key: str) -> tuple[int, ...]:
    """The shape of a convolution's weight."""
    if key not in tensors:
        raise CheckpointError(f"the tensor {key} is missing")
    found = tuple(tensors[key].shape)
    if len(found) != 4 or 0 in found:
        raise CheckpointError(f"the tensor {key} has shape {list(found)}, not a convolution's")
    return found


def count_layers(tensors: Mapping[str, Tensor], prefix: str) -> int:
    """How many numbered modules lie directly under `prefix`."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
    return len({match[1] for key in tensors if (match := pattern.match(key))})


def checked_anchors(anchors: Anchors, per_cell: int, settings: str) -> Anchors:
    """`anchors`, if there are as many in a cell as the head's tensors have."""
    if per_cell != len(anchors.cell(0)):
        raise CheckpointError(
            f"it has {per_cell} anchors a cell, not {len(anchors.cell(0))}, and does not record "
            f"their shapes; pass config= with a dict or a .json file that gives its {settings}"
        )
    return anchors


def resnet(
    tensors: Mapping[str, Tensor], stem: str, stages: Sequence[str], norm: Norm | None = None
) -> ResNet:
    """The ResNet or ResNeXt whose blocks lie under `stages`, named as torchvision names them.

    `norm` is the one that it has in place of BatchNorm, which no shape shows.
    """
    first = f"{stages[0]}.0"
    if f"{first}.conv1.weight" not in tensors:
        raise CheckpointError("its backbone is not a ResNet with an FPN, so objdet does not run it")
    if norm is None and not any(
        key.endswith(".running_var") for key in tensors if key.startswith(first)
    ):
        raise CheckpointError("its backbone has GroupNorm or the like, which objdet does not run")
    width, group_width = shape(tensors, f"{first}.conv2.weight")[:2]
    basic = f"{first}.conv3.weight" not in tensors
    return ResNet.model_validate(
        {
            "blocks": [count_layers(tensors, stage) for stage in stages],
            "groups": width // group_width,
            "group_width": group_width,
            "stem_channels": shape(tensors, f"{stem}.weight")[0],
            "first_stage_channels": width if basic else shape(tensors, f"{first}.conv3.weight")[0],
            "basic": basic,
            "norm": norm,
        }
    )
