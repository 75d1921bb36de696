"""Reading any checkpoint's tensors, without running anything in it."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import Tensor

from objdet.checkpoints.containers.archives import PickleArchive, ZipArchive, is_tensor
from objdet.checkpoints.containers.unpickling import StandIn, fields
from objdet.errors import CheckpointError
from objdet.files.formats import file_format

SAVED_KEY = "objdet"  # The metadata entry of a file that objdet saved.
_WEIGHT_ENTRIES = ("state_dict", "model", "model_state_dict", "model_state")


@dataclass(frozen=True)
class Checkpoint:
    """A file's tensors, on the CPU and independent of the file, and whatever lay beside them."""

    path: Path
    tensors: dict[str, Tensor]
    extras: dict[Any, Any] = field(default_factory=dict)


def read_checkpoint(path: Path) -> Checkpoint:
    container = file_format(path)
    with _parsing(path):
        if container == "safetensors":
            return _read_safetensors(path)
        with path.open("rb") as file:
            archive = ZipArchive(file) if container == "zip" else PickleArchive(file)
            records, extras = _find_weights(archive.content)
            tensors = {key: archive.tensor(record) for key, record in records.items()}
        return Checkpoint(path, _unwrapped(tensors), extras)


def read_pickled(path: Path) -> Any:
    """What `pickle.dump` or `torch.save` wrote, as plain containers and stand-ins."""
    container = file_format(path)
    with _parsing(path), path.open("rb") as file:
        return (ZipArchive(file) if container == "zip" else PickleArchive(file)).content


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"cannot load {path}: {error}") from error
    except (EOFError, struct.error) as error:
        raise CheckpointError(f"{path} is cut short") from error
    except Exception as error:  # Damaged bytes can break a parser in any way at all.
        detail = str(error).partition("\n")[0][:200]
        raise CheckpointError(
            f"{path} is damaged or cut short ({type(error).__name__}: {detail})"
        ) from error


def _read_safetensors(path: Path) -> Checkpoint:
    from safetensors import safe_open

    with safe_open(path, framework="pt") as file:
        # The library maps the file, which its owner may go on to overwrite.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
    return Checkpoint(path, tensors if SAVED_KEY in metadata else _unwrapped(tensors), metadata)


def _find_weights(content: Any) -> tuple[dict[str, StandIn], dict[Any, Any]]:
    """Split what was saved into the state dict and the rest."""
    entries = fields(content)
    if _is_state_dict(entries):
        return entries, {}
    for value in (content, entries.get("model")):
        if isinstance(value, StandIn) and "_modules" in fields(value):
            raise CheckpointError(
                f"it is a whole pickled model ({value.name[:100]!r}), which only its own code "
                "can open; objdet runs none, so save model.state_dict() instead"
            )
    holders = [key for key, value in entries.items() if _is_state_dict(fields(value))]
    holders = [key for key in _WEIGHT_ENTRIES if key in holders][:1] or holders
    if len(holders) == 1:
        extras = {key: value for key, value in entries.items() if key != holders[0]}
        return fields(entries[holders[0]]), extras
    if holders:
        names = ", ".join(repr(key) for key in holders[:5] if isinstance(key, str))
        raise CheckpointError(f"it holds several sets of weights ({names}); save one alone")
    if "blobs" in entries:
        raise CheckpointError("it is a Caffe2 (Detectron 1) file, which objdet does not run")
    raise CheckpointError("it holds no state dict, that is, no dict of nothing but named tensors")


def _is_state_dict(entries: dict[Any, Any]) -> bool:
    return bool(entries) and all(
        isinstance(key, str) and is_tensor(value) for key, value in entries.items()
    )


def _unwrapped(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the prefix that a wrapper, such as Lightning's or a user's own, puts on every key.

    A detector has several parts at its top level, so no prefix of its own is common to all.
    """
    columns = zip(*(key.split(".")[:-1] for key in tensors), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, columns)))
    return {key.split(".", depth)[-1]: tensor for key, tensor in tensors.items()}
