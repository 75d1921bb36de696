"""A pickled `torch.nn.Module` as a tree of plain data, for files that hold no state dict."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from torch import Tensor

from objdet.checkpoints.containers.archives import Archive, is_tensor
from objdet.checkpoints.containers.unpickling import StandIn, fields
from objdet.errors import CheckpointError

# The largest detectors have about a thousand. Shared children can make a short file's tree endless.
_MOST_MODULES = 20_000


@dataclass(frozen=True)
class PickledModule:
    """`kind` is the class's full name, such as `torch.nn.modules.conv.Conv2d`.

    `tensors` are its own parameters and buffers. Those and `children` are in order, without any
    that is None. Among the other `attributes`, tensors are built and objects stay stand-ins.
    """

    kind: str
    children: dict[str, "PickledModule"]
    tensors: dict[str, Tensor]
    attributes: dict[str, Any]


def is_module(value: Any) -> bool:
    return isinstance(value, StandIn) and "_modules" in fields(value)


def read_modules(archive: Archive, records: dict[str, StandIn]) -> dict[str, PickledModule]:
    modules_read = count(1)

    def read(record: StandIn) -> PickledModule:
        if next(modules_read) > _MOST_MODULES:
            raise CheckpointError("its pickled model has too many modules to be a detector")
        state = dict(fields(record))
        children = fields(state.pop("_modules", None))
        tensors = fields(state.pop("_parameters", None)) | fields(state.pop("_buffers", None))
        return PickledModule(
            record.name,
            {str(name): read(child) for name, child in children.items() if is_module(child)},
            {
                str(name): archive.tensor(value)
                for name, value in tensors.items()
                if is_tensor(value)
            },
            {
                name: archive.tensor(value) if is_tensor(value) else value
                for name, value in state.items()
            },
        )

    return {entry: read(record) for entry, record in records.items()}
