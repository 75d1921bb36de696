"""Paths as users write them."""

import os
from pathlib import Path

from objdet.errors import ObjdetError


def expand_home(path: str | os.PathLike[str]) -> Path:
    """`path` with a leading `~` expanded. As in a shell, `~name` is a plain name if no user's."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111  (Path's raises a RuntimeError)
    if expanded.parts[:1] == ("~",) and os.fspath(path).startswith("~"):
        raise ObjdetError(f"{path} starts with ~, but this user has no home folder")
    return expanded
