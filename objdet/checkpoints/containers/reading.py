"""Reading any checkpoint's tensors, without running anything in it."""

import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from os.path import commonprefix
from pathlib import Path
from typing import Any

from torch import Tensor

from objdet.checkpoints.containers.archives import PickleArchive, ZipArchive, is_tensor
from objdet.checkpoints.containers.modules import PickledModule, is_module, read_modules
from objdet.checkpoints.containers.unpickling import StandIn, fields
from objdet.errors import CheckpointError
from objdet.files.formats import file_format

SAVED_KEY = "objdet"  # The metadata entry of a file that objdet saved.
# Where training code keeps the state dict, in order of preference.
_WEIGHT_ENTRIES = ("state_dict", "model", "model_state_dict", "model_state")


@dataclass(frozen=True)
class Checkpoint:
    """A file's tensors, on the CPU and independent of the file, and whatever lay beside them.

    A file of whole pickled `modules` has no `tensors`. Those are by their entries in the saved
    dict, or under "" if one was saved alone.
    """

    path: Path
    tensors: dict[str, Tensor]
    extras: dict[Any, Any] = field(default_factory=dict)
    modules: dict[str, PickledModule] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors, for a reader that cannot use a pickled module."""
        if self.modules:
            kind = next(iter(self.modules.values())).kind
            raise CheckpointError(
                f"it is a whole pickled model ({kind[:100]!r}), which only its own code "
                "can open; objdet runs none, so save model.state_dict() instead"
            )
        return self.tensors


def read_checkpoint(path: Path, data_calls: Collection[str] = ()) -> Checkpoint:
    """`data_calls` names more classes that its pickle may call, since they only rebuild data."""
    container = file_format(path)
    with _parsing(path):
        if container == "safetensors":
            return _read_safetensors(path)
        with path.open("rb") as file:
            archive = (ZipArchive if container == "zip" else PickleArchive)(file, data_calls)
            if roots := _find_modules(archive.content):
                entries = {} if is_module(archive.content) else fields(archive.content)
                extras = {key: value for key, value in entries.items() if key not in roots}
                return Checkpoint(path, {}, extras, read_modules(archive, roots))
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


def _find_modules(content: Any) -> dict[str, StandIn]:
    """The whole modules in a file that keeps its model as one, and not as a state dict."""
    if is_module(content):
        return {"": content}
    entries = fields(content)
    has_state_dict = any(_is_state_dict(fields(value)) for value in entries.values())
    if has_state_dict and not is_module(entries.get("model")):
        return {}
    return {key: value for key, value in entries.items() if is_module(value)}


def _find_weights(content: Any) -> tuple[dict[str, StandIn], dict[Any, Any]]:
    """Split what was saved into the state dict and the rest."""
    entries = fields(content)
    if _is_state_dict(entries):
        return entries, {}
    holders = [key for key, value in entries.items() if _is_state_dict(fields(value))]
    if usual := [key for key in _WEIGHT_ENTRIES if key in holders]:
        holders = usual[:1]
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
    # These are lists of names, and not strings, so the prefix ends at a dot.
    depth = len(commonprefix([key.split(".")[:-1] for key in tensors]))  # noqa: RUF071
    return {key.split(".", depth)[-1]: tensor for key, tensor in tensors.items()}
