"""The kinds of value in a config, for `Section.get`. Each converts one, or raises."""

from collections.abc import Callable
from typing import Any, TypeVar

from objdet import options
from objdet.checkpoints.resizing import LARGEST_SIDE, SMALLEST_SIDE

T = TypeVar("T")

# Far above any real setting. They keep a wild one from overflowing or from taking minutes to build.
_LARGEST_NUMBER = 1e19
_LARGEST_COUNT = 1_000_000
_MOST_LAYERS = 64
_LARGEST_FACTOR = 16


def number(value: Any) -> float:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and abs(value) < _LARGEST_NUMBER):  # NaN fails the comparison too.
        raise TypeError("it must be a number")
    return float(value)


def positive(value: Any) -> float:
    if number(value) <= 0:
        raise ValueError("it must be above 0")
    return float(value)


def factor(value: Any) -> float:
    """One that scales a network's widths or depths."""
    if not 1 / _MOST_LAYERS <= number(value) <= _LARGEST_FACTOR:
        raise ValueError(f"it must be from 1/{_MOST_LAYERS} to {_LARGEST_FACTOR}")
    return float(value)


def fraction(value: Any) -> float:
    return options.fraction("it", number(value))


def integer(value: Any) -> int:
    if not number(value).is_integer():
        raise TypeError("it must be a whole number")
    return int(value)


def count(value: Any) -> int:
    return _within(value, 1, _LARGEST_COUNT)


def layer_count(value: Any) -> int:
    return _within(value, 0, _MOST_LAYERS)


def input_side(value: Any) -> int:
    return _within(value, SMALLEST_SIDE, LARGEST_SIDE)


def pixels(value: Any) -> int:
    """A length that an input must be able to hold."""
    return _within(value, 1, LARGEST_SIDE)


def level(value: Any) -> int:
    """One channel of a pixel."""
    return _within(value, 0, 255)


def _within(value: Any, least: int, most: int) -> int:
    return options.whole_number("it", integer(value), least, most)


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
        if not is_list(value) or not value or length not in (None, len(value)):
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
        is_nested = is_list(value) and value and is_list(value[0])
        rows = list_of(list_of(positive))(value if is_nested else [value])
        if len(rows) not in (1, levels) or len(set(map(len, rows))) > 1:
            raise ValueError(f"it must be one list, or {levels} of equal length")
        return rows

    return read


def three(kind: Callable[[Any], float]) -> Callable[[Any], tuple[float, float, float]]:
    """A value for each colour channel. A list of one serves all three."""

    def read(value: Any) -> tuple[float, float, float]:
        is_single = is_list(value) and len(value) == 1
        first, second, third = list_of(kind, 3)(value * 3 if is_single else value)
        return first, second, third

    return read


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
