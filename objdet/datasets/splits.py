"""The names of splits, which each tool spells its own way."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from objdet.datasets.records import Dataset
from objdet.errors import ObjdetError

# For each split, a function that reads it. A dataset without splits has the one name "".
Readers: TypeAlias = Mapping[str, Callable[[], Dataset]]

_STANDARD = {"train": "train(ing)?", "val": "val(id|idation)?", "test": "test(ing)?"}
_SPELLINGS = re.compile(
    "(obj_)?({})[_-]?(20[0-9][0-9])?(_?(data|images|labels|set))?".format(
        "|".join(f"(?P<{name}>{pattern})" for name, pattern in _STANDARD.items())
    ),
    re.IGNORECASE,
)


def standard_name(name: str) -> str | None:
    """`train`, `val` or `test` for such names as `valid`, `val2017` and `obj_train_data`."""
    match = _SPELLINGS.fullmatch(name)
    return next(standard for standard in _STANDARD if match[standard]) if match else None


def split_folder(path: Path, root: Path) -> str:
    """The first folder from `root` down to the file `path` that is named as a split, or ""."""
    return next(filter(standard_name, path.parts[len(root.parts) : -1]), "")


def by_split_folder(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Files that lie outside the splits' folders, such as previews, belong to none."""
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(split_folder(file, root), []).append(file)
    return {name: group for name, group in groups.items() if name or len(groups) == 1}


def public_names(own_names: Iterable[str]) -> dict[str, str]:
    """Each split's own name, by its standard one; but by its own where two would share that."""
    standard = {name: standard_name(name) or name for name in own_names}
    uses = Counter(standard.values())
    return {short if uses[short] == 1 else name: name for name, short in standard.items()}


def choose_split(readers: Readers, wanted: str | None, dataset: Path) -> str:
    """The own name of `wanted`. By default that of `val`, or else `test`, or else the only one."""
    names = public_names(readers)
    listed = ", ".join(names)
    if wanted is None:
        for default in ("val", "test"):
            if default in names:
                return names[default]
        if len(names) > 1:
            raise ObjdetError(f"{dataset} has the splits {listed}; name one with split")
        return next(iter(readers))
    if not listed:
        raise ObjdetError(f"{dataset} has no splits, so none called {wanted!r}; leave out split")
    if wanted in readers:
        return wanted
    # "valid" may stand for val2017, but "val2014" may not.
    if wanted.isalpha() and (standard := standard_name(wanted)) in names:
        return names[standard]
    raise ObjdetError(f"{dataset} has no split {wanted!r}; it has {listed}")
