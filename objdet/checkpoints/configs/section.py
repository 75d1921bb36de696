"""Reading a training config so that no setting is passed over unseen."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar, cast

from objdet.checkpoints.configs.values import is_list, unchanged
from objdet.errors import CheckpointError, ObjdetError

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
        # All the sections of a config share this list, so that one error names every unknown key.
        self._closed: list[Section] = parent._closed if parent else []

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def is_none(self, key: str) -> bool:
        """Whether it is there as None, for a setting where that is not its default."""
        return key in self._values and key not in self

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
        except (TypeError, ValueError, OverflowError, ObjdetError) as error:
            self.refuse(key, str(error))

    def choose(self, key: str, choices: Mapping[Any, T], default: Any = _REQUIRED) -> T:
        """What `choices` has for the value of `key`. A list matches a tuple."""
        value = self.get(key, lambda found: tuple(found) if is_list(found) else found, default)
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

    def sections(self, key: str, count: int) -> list["Section"]:
        """A list of `count` groups of settings, or one group that serves as each."""
        if not is_list(values := self.get(key, unchanged)):
            return [self.section(key)] * count
        if len(values) != count:
            self.refuse(key, f"it must be one group of settings, or a list of {count}")
        names = [f"{key}[{index}]" for index in range(count)]
        for name, group in zip(names, values, strict=True):
            self._children.setdefault(name, Section(group, self.name(name), self))
        return [self._children[name] for name in names]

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
