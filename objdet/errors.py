"""The errors that objdet raises for bad input, weights and downloads."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class ObjdetError(Exception):
    """Base of every error caused by input, weights or download."""


class ImageError(ObjdetError):
    """An image is missing, broken or ambiguous."""


class CheckpointError(ObjdetError):
    """A checkpoint or its config cannot be read, or does not fit the architecture."""


class DownloadError(ObjdetError):
    """Weights could not be fetched."""


class UnreachableError(DownloadError):
    """The server is down, or cannot be reached from here. The file itself may be fine."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> ObjdetError:
    """An error for a misspelt name, with the nearest of the `known` ones."""
    nearest = difflib.get_close_matches(name, list(known), n=3, cutoff=0)
    return ObjdetError(f"unknown {kind} {name!r}; the nearest names are {', '.join(nearest)}")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or repr(error)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ObjdetError(
            f"{purpose} needs the {extra!r} extra: in objdet's checkout, run "
            f'pip install ".[{extra}]" ({error})'
        ) from error
