"""Holding a zoo model to the config that a file was trained with."""

import math
import reprlib
from collections.abc import Iterator
from typing import Any

from objdet.checkpoints.recipe import Recipe
from objdet.checkpoints.resizing import with_image_size
from objdet.errors import CheckpointError
from objdet.specs import Anchors, ModelSpec, Spec

_MOST_SHOWN = 6  # Differences in one message, which should fit a few lines of a terminal.
_TOLERANCE = 1e-4  # The manifest and configs round the same number to different lengths.


def require_agreement(zoo: ModelSpec, own: Recipe, image_size: int | None) -> None:
    """Refuse unless only the classes differ, after `image_size` is applied to both."""
    specs = own.spec.replace(classes=zoo.classes), zoo
    found, expected = (with_image_size(spec, image_size) if image_size else spec for spec in specs)
    if differences := list(_differences("", found, expected)):
        more = "; and more" if len(differences) > _MOST_SHOWN else ""
        raise CheckpointError(
            f"its config ({own.sources.size}) disagrees with that model: "
            f"{'; '.join(differences[:_MOST_SHOWN])}{more}. To use that config, pass the file as "
            "the model, with no zoo name"
        )


def _differences(path: str, found: Any, expected: Any) -> Iterator[str]:
    if isinstance(found, Spec) and type(found) is type(expected):
        for name, value in found:
            if not _are_same_anchors(name, found, expected):
                yield from _differences(f"{path}.{name}", value, getattr(expected, name))
    elif _are_specs(found) and _are_specs(expected) and len(found) == len(expected):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            yield from _differences(f"{path}.{index}", *pair)
    elif not _is_close(found, expected):
        yield f"{path[1:]} is {_shown(found)}, not {_shown(expected)}"


def _are_specs(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(item, Spec) for item in value)


def _are_same_anchors(field: str, found: Spec, expected: Any) -> bool:
    """The same anchors can be listed once, or for each level."""
    if not isinstance(found, Anchors) or field not in ("sizes", "ratios"):
        return False

    def for_each_level(anchors: Anchors) -> Any:
        rows = getattr(anchors, field)
        return rows * len(found.strides) if len(rows) == 1 else rows

    return _is_close(for_each_level(found), for_each_level(expected))


def _is_close(found: Any, expected: Any) -> bool:
    if isinstance(found, tuple) and isinstance(expected, tuple):
        return len(found) == len(expected) and all(map(_is_close, found, expected))
    if isinstance(found, float) and isinstance(expected, float):
        return math.isclose(found, expected, rel_tol=_TOLERANCE)
    return bool(found == expected)


def _shown(value: Any) -> str:
    return type(value).__name__ if isinstance(value, Spec) else reprlib.repr(value)
