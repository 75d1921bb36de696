"""Reading a training config so that no setting is passed over unseen."""

import os
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

from pydantic import ValidationError

from objdet.errors import CheckpointError
from objdet.files.text import read_json, read_text
from objdet.specs import Thresholds

LARGEST_CONFIG = 1_000_000

# A file's path, or the settings themselves.
Config: TypeAlias = Path | dict[Any, Any]

T = TypeVar("T")
_REQUIRED: Any = object()


class Section:
    """A dict in a config. `finish` refuses every key that was neither read nor waived."""

    def __init__(self, values: Any, path: str = "", parent: "Section | None" = None) -> None:
        if not isinstance(values, Mapping):
            raise CheckpointError(f"{path or 'the config'} is not a group of settings")
        self._values = values
        self._path = path
        self._seen: set[str] = set()
        self._children: dict[str, Section] = {}
        self._closed: list[Section] = parent._closed if parent else []  # One for the whole config.

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def name(self, key: object) -> str:
        return f"{self._path}.{key}" if self._path else str(key)

    def get(self, key: str, kind: Callable[[Any], T], default: Any = _REQUIRED) -> T:
        """The value of `key` through `kind`, or `default` where it is absent or None."""
        self._seen.add(key)
        if key not in self:
            if default is _REQUIRED:
                raise CheckpointError(f"the config has no {self.name(key)}")
            return cast(T, default)
        try:
            return kind(self._values[key])
        except (TypeError, ValueError, OverflowError) as error:
            self.refuse(key, str(error))

    def choose(self, key: str, choices: Mapping[Any, T], default: Any = _REQUIRED) -> T:
        """What `choices` has for the value of `key`. A list matches a tuple."""
        value = self.get(key, lambda found: tuple(found) if _is_list(found) else found, default)
        # Compared one by one, since the value need not be hashable.
        if value not in list(choices):
            self.refuse(key, f"objdet runs only {' or '.join(map(repr, choices))}", value)
        return choices[value]

    def one_of(self, key: str, *choices: T, default: Any = _REQUIRED) -> T:
        return self.choose(key, {choice: choice for choice in choices}, default)

    def spelling(self, *keys: str) -> str:
        """The first of a setting's names that the config uses."""
        return next((key for key in keys if key in self), keys[0])

    def require(self, **settings: Any) -> None:
        """Refuse any of these settings unless it is absent or has the given value."""
        for key, value in settings.items():
            self.one_of(key, value, default=value)

    def waive(self, keys: str) -> None:
        """Accept settings, separated by spaces, that do not change inference."""
        self._seen.update(keys.split())

    def waive_rest(self) -> None:
        self._seen.update(self._values)

    def section(self, key: str, *, optional: bool = False) -> "Section":
        if key not in self._children:
            values = self.get(key, unchanged, {} if optional else _REQUIRED)
            self._children[key] = Section(values, self.name(key), self)
        return self._children[key]

    def refuse(self, key: str, reason: str, default: Any = None) -> NoReturn:
        raise CheckpointError(f"{self._quote(key, default)} is not supported: {reason}")

    def close(self) -> None:
        """Say that this section is read. The next `finish` in its config checks it too."""
        self._closed.append(self)

    def finish(self) -> None:
        self.close()
        unknown = list(dict.fromkeys(key for closed in self._closed for key in closed._unknown()))
        if unknown:
            verb, these = ("is", "this setting") if len(unknown) == 1 else ("are", "these settings")
            raise CheckpointError(
                f"{', '.join(unknown)} {verb} not supported: objdet does not know {these}, which "
                "may change results"
            )

    def _unknown(self) -> Iterator[str]:
        yield from (self._quote(key) for key in self._values if key not in self._seen)
        for child in self._children.values():
            yield from child._unknown()

    def _quote(self, key: str, default: Any = None) -> str:
        return f"{self.name(key)} = {reprlib.repr(self._values.get(key, default))}"


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e19:
        raise TypeError("it must be a number")
    return float(value)


def positive(value: Any) -> float:
    if number(value) <= 0:
        raise ValueError("it must be above 0")
    return float(value)


def fraction(value: Any) -> float:
    if not 0 <= number(value) <= 1:
        raise ValueError("it must be from 0 to 1")
    return float(value)


def integer(value: Any) -> int:
    if not number(value).is_integer():
        raise TypeError("it must be a whole number")
    return int(value)


def count(value: Any) -> int:
    if not 1 <= integer(value) <= 1_000_000:
        raise ValueError("it must be from 1 to 1,000,000")
    return int(value)


def layer_count(value: Any) -> int:
    if not 0 <= integer(value) <= 64:
        raise ValueError("it must be from 0 to 64")
    return int(value)


def unchanged(value: Any) -> Any:
    return value


def flag(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError("it must be true or false")
    return bool(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("it must be a string")
    return value


def list_of(kind: Callable[[Any], T], length: int | None = None) -> Callable[[Any], tuple[T, ...]]:
    def read(value: Any) -> tuple[T, ...]:
        if not _is_list(value) or not value or len(value) != (length or len(value)):
            raise TypeError(f"it must be a list of {length or 'one or more'} values")
        return tuple(map(kind, value))

    return read


def square_side(value: Any) -> int:
    """A size that upstream takes as one number or as a pair."""
    sides = set(list_of(count, 2)(value if isinstance(value, list) else [value] * 2))
    if len(sides) > 1:
        raise ValueError("width and height must be equal")
    return sides.pop()


def per_level(levels: int) -> Callable[[Any], tuple[tuple[float, ...], ...]]:
    """Anchor sizes or ratios: a list for each level, or one (nested or flat) for all."""

    def read(value: Any) -> tuple[tuple[float, ...], ...]:
        is_nested = _is_list(value) and value and _is_list(value[0])
        rows = list_of(list_of(positive))(value if is_nested else [value])
        if len(rows) not in (1, levels) or len(set(map(len, rows))) > 1:
            raise ValueError(f"it must be one list, or {levels} of equal length")
        return rows

    return read


def three(kind: Callable[[Any], float]) -> Callable[[Any], tuple[float, float, float]]:
    """A value for each colour channel. A list of one serves all three."""

    def read(value: Any) -> tuple[float, float, float]:
        is_single = _is_list(value) and len(value) == 1
        first, second, third = list_of(kind, 3)(value * 3 if is_single else value)
        return first, second, third

    return read


def read_config(path: Path) -> str:
    """A config's text. Anything too large to be one is refused before a parser sees it."""
    check_config_size(path)
    return read_text(path)


def check_config_size(path: Path) -> None:
    if os.path.isfile(path) and path.stat().st_size > LARGEST_CONFIG:  # noqa: PTH113
        raise CheckpointError(f"{path} is too large to be a config")


def files_beside(checkpoint: Path, suffixes: tuple[str, ...], content: bytes) -> list[Path]:
    """The config-sized files in a checkpoint's folder in which the pattern `content` occurs."""
    found = []
    for path in sorted(checkpoint.parent.glob("*")):
        if path.suffix.lower() not in suffixes or path.name.startswith(".") or path == checkpoint:
            continue
        with suppress(OSError):
            is_small = path.is_file() and path.stat().st_size <= LARGEST_CONFIG
            if is_small and re.search(content, path.read_bytes()):
                found.append(path)
    return found


def plain_settings(value: Any) -> Any:
    """A dict from a user's program as JSON would hold it."""
    if isinstance(value, Mapping):
        return {key: plain_settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_settings(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def read_json_settings(config: Config | None, example: str) -> dict[Any, Any]:
    """What a user wrote down for an origin that keeps its settings in code, if anything."""
    if not isinstance(config, Path):
        return config or {}
    if config.suffix.lower() != ".json":
        raise CheckpointError(
            f"its settings live in Python code, which objdet never runs; config= takes {example}"
        )
    check_config_size(config)
    if not isinstance(settings := read_json(config), dict):
        raise CheckpointError(f"{config} is not a group of settings")
    return settings


def thresholds(min_score: float, iou_threshold: float, max_detections: int) -> Thresholds:
    """A config's own threshold is for evaluation; the default for looking at is never below it."""
    return Thresholds(
        min_score=max(Thresholds().min_score, min_score),
        eval_min_score=min_score,
        iou_threshold=iou_threshold,
        max_detections=max_detections,
    )


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
