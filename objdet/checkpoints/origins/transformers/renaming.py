"""Where the tensors that transformers loaded lie in their file, so that objdet can load them alone.

transformers renames tensors, repeats tied ones, and cuts a joint projection in three.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

# A key of the file, the first of its flattened values, and a shape.
Place = tuple[str, int, list[int]]
_COMPARED_FIRST = 16


def find_places(
    loaded: Mapping[str, Tensor], stored: Mapping[str, Tensor]
) -> dict[str, Place] | None:
    """Found by value, so nothing is assumed of the names. None if a tensor is not in the file."""
    pieces: dict[bytes, list[tuple[str, int, Tensor]]] = defaultdict(list)
    for key, tensor in stored.items():
        values = tensor.flatten().float()
        for start in {0, len(values) // 3, 2 * len(values) // 3}:
            pieces[_opening(values[start:])].append((key, start, values[start:]))

    places = {}
    for name, tensor in loaded.items():
        values = tensor.flatten()
        for key, start, piece in pieces[_opening(values)]:
            if torch.equal(piece[: len(values)].view(torch.int32), values.view(torch.int32)):
                places[name] = key, start, list(tensor.shape)
                break
        else:
            return None
    return places


def take_places(places: Mapping[str, Place], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """No two of the tensors share memory, which saving would refuse."""
    tensors, used = {}, set()
    for name, (key, start, shape) in places.items():
        whole = stored[key].flatten()
        piece = whole[start : start + torch.Size(shape).numel()].view(shape)
        tensors[name] = piece.to(torch.float32, copy=key in used or piece.numel() < len(whole))
        used.add(key)
    return tensors


def _opening(values: Tensor) -> bytes:
    return values[:_COMPARED_FIRST].numpy().tobytes()
