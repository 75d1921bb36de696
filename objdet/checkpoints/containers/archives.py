"""The containers that `torch.save` and `pickle.dump` write, and the tensors recorded in them.

`torch.load` is no use here: its safe mode refuses real training files, and its other mode can
run code. Only the tensors asked for are read, so an optimizer's state costs nothing.
"""

import io
import math
import re
import zipfile
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from objdet.checkpoints.containers.unpickling import StandIn, unpickle
from objdet.errors import CheckpointError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # The first pickle of a file from before PyTorch 1.6.
# Weights hardly compress, so a member that claims this many times the file's size is a zip bomb.
_MOST_COMPRESSION = 100
_STORAGE_TYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}
_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_ARRAY, _BUFFER = "numpy.core.multiarray._reconstruct", "numpy.core.numeric._frombuffer"


@dataclass(frozen=True, slots=True)
class _Storage:
    key: str
    dtype: torch.dtype
    count: int

    @property
    def size(self) -> int:
        return self.count * self.dtype.itemsize


class Archive:
    """An open checkpoint. `content` is what was saved, with stand-ins for its tensors."""

    content: Any

    def __init__(self) -> None:
        self._storages: dict[str, _Storage] = {}
        self._loaded: dict[str, Tensor] = {}

    def tensor(self, record: StandIn) -> Tensor:
        """Build the tensor or NumPy array that `record` stands for, in memory of its own."""
        if record.name in _PARAMETERS:
            return self.tensor(record.args[0])
        if record.name not in _TENSORS:
            return _array(record)
        storage, offset, shape, strides = record.args[:4]
        if math.prod(map(int, shape)) > storage.count:
            raise ValueError("a tensor is larger than its storage")
        if storage.key not in self._loaded:
            with self._open(storage) as file:
                data = torch.empty(storage.size, dtype=torch.uint8)
                if file.readinto(data.numpy().data) != storage.size:
                    raise EOFError
            self._loaded[storage.key] = data.view(storage.dtype)
        return self._loaded[storage.key].as_strided(shape, strides, offset)

    def _open(self, storage: _Storage) -> Any:
        raise NotImplementedError

    def _note_storage(self, saved: Any) -> Any:
        """`saved` is ("storage", type, key, device, count, view), or ("module", class, ...)."""
        if saved[0] == "module":
            return saved[1]
        # The device, saved[3], is passed over: everything loads on the CPU.
        dtype = _STORAGE_TYPES[saved[1].name.rpartition(".")[2]]
        if any(saved[5:]):
            raise CheckpointError("it was saved by a PyTorch older than 0.4")
        storage = _Storage(saved[2], dtype, int(saved[4]))
        return self._storages.setdefault(storage.key, storage)


class ZipArchive(Archive):
    """What `torch.save` writes since PyTorch 1.6."""

    def __init__(self, file: IO[bytes], data_calls: Collection[str] = ()) -> None:
        super().__init__()
        self._size = file.seek(0, io.SEEK_END)
        self._zip = zipfile.ZipFile(file)
        self._members = {info.filename.partition("/")[2]: info for info in self._zip.infolist()}
        if "constants.pkl" in self._members:
            raise CheckpointError("it is a TorchScript program; save the model's state_dict")
        if "data.pkl" not in self._members:
            raise CheckpointError("it is a zip archive, but not PyTorch's; unpack it first")
        if "byteorder" in self._members and self._member("byteorder").read() != b"little":
            raise CheckpointError("it was saved on a big-endian machine")
        self.content = unpickle(
            io.BytesIO(self._member("data.pkl").read()), self._note_storage, data_calls
        )

    def _member(self, name: str) -> IO[bytes]:
        info = self._members[name]
        if info.file_size > _MOST_COMPRESSION * self._size:
            raise ValueError(f"{name} claims {info.file_size} bytes")
        if getattr(info, "CRC", None) == 0:
            del info.CRC  # PyTorch can be told to write no checksums.
        return self._zip.open(info)

    def _open(self, storage: _Storage) -> IO[bytes]:
        if self._members[f"data/{storage.key}"].file_size != storage.size:
            raise ValueError("a storage has the wrong size")
        return self._member(f"data/{storage.key}")


class PickleArchive(Archive):
    """A plain pickle, or the run of pickles and storages that older `torch.save` wrote."""

    def __init__(self, file: IO[bytes], data_calls: Collection[str] = ()) -> None:
        super().__init__()
        self._file = file
        self._offsets: dict[str, int] = {}
        self.content = unpickle(file, data_calls=data_calls)
        if self.content != _LEGACY_MAGIC:
            return
        unpickle(file)  # The format's version.
        if not unpickle(file)["little_endian"]:
            raise CheckpointError("it was saved on a big-endian machine")
        self.content = unpickle(file, self._note_storage, data_calls)
        keys = unpickle(file)
        position = file.tell()
        for key in keys:
            self._offsets[key] = position + 8  # Each storage follows its length.
            position += 8 + self._storages[key].size
        if position > file.seek(0, io.SEEK_END):
            raise EOFError

    def _open(self, storage: _Storage) -> Any:
        self._file.seek(self._offsets[storage.key])
        return nullcontext(self._file)


def is_tensor(value: Any) -> bool:
    return isinstance(value, StandIn) and value.name in (*_TENSORS, *_PARAMETERS, _ARRAY, _BUFFER)


def _array(record: StandIn) -> Tensor:
    if record.name == _BUFFER:
        data, dtype, shape, order = record.args
    else:
        _version, shape, dtype, is_fortran, data = record.state
        order = "F" if is_fortran else "C"
    if isinstance(data, StandIn):  # Protocol 2 has no bytes, so it encodes a string.
        data = data.args[0] if data.args else b""
    if isinstance(data, str):
        data = data.encode("latin1")
    code = dtype.state[1] + dtype.args[0]
    if not re.fullmatch("[<>|=][biuf][1248]", code):
        raise CheckpointError(f"it has an array of {code[:20]!r} among its weights")
    array = np.frombuffer(data, code).reshape(shape, order=order)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
