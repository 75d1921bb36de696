"""Parsing a pickle without importing or calling anything that it names.

Every class or function becomes an inert `StandIn` that records its arguments. Tensors and arrays
are built from those records afterwards, by objdet's own code.
"""

import pickle
from collections.abc import Callable, Collection
from typing import IO, Any, ClassVar, NoReturn, Self

from objdet.errors import CheckpointError

# Calls that only rebuild data. Any other would have run code, so the file is refused.
_DATA_CALLS = {
    "builtins": "bytearray bytes complex frozenset getattr list range set slice tuple",
    "_codecs": "encode",
    "collections": "Counter defaultdict deque",
    "copyreg": "_reconstructor",
    "datetime": "date datetime time timedelta timezone",
    "dill._dill": "_load_type",
    "mmengine.config.config": "Config ConfigDict",
    "numpy": "dtype",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric": "_frombuffer",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "torch": "Size device",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_parameter _rebuild_parameter_with_state _rebuild_tensor "
    "_rebuild_tensor_v2 _rebuild_tensor_v3",
    "types": "SimpleNamespace",
}
_MOST_NESTED_TUPLES = 5_000  # Far more than real files have, and far too few to overflow the stack.
_ALIASES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
    "pathlib._local": "pathlib",
}


class StandIn:
    """In place of an object in a pickle: the `name` of its class or builder, and what it was given.

    A class that the pickle only mentions is a subclass of this one.
    """

    name: ClassVar[str] = ""
    is_data: ClassVar[bool] = False
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **_keywords: Any) -> Self:
        self = super().__new__(cls)
        self.args, self.state, self.items = args, None, {}
        return self

    def __init__(self, *_args: Any) -> None:
        # A plain object is restored through __new__ alone; only a call arrives here.
        if not self.is_data:
            self._refuse()

    def __call__(self, *args: Any) -> "StandIn":
        # Where dill is installed, it spells these two types as calls that look them up.
        if self.name != "dill._dill._load_type" or self.args not in (("set",), ("MethodType",)):
            self._refuse()
        return StandIn.__new__(StandIn, *args)

    def _refuse(self) -> NoReturn:
        raise CheckpointError(
            f"its pickle would run code ({self.name[:100]!r}), so it was refused and nothing was "
            "run; if you trust it, save its state_dict alone where it was trained"
        )

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, _value: Any) -> None:
        """List subclasses are filled through this. None of them matters to inference."""


class _Dict(dict[Any, Any]):
    def __setstate__(self, _state: Any) -> None:
        """Drop attributes, such as a state dict's `_metadata`."""


def _with_nesting_limit(load_tuple: Callable[[Any], None]) -> Callable[[Any], None]:
    """Hashing a tuple recurses unchecked, so a deep one as a key would crash the interpreter."""

    def load(unpickler: Any) -> None:
        load_tuple(unpickler)
        built, counts = unpickler.stack[-1], unpickler.nested_tuples
        counts[id(built)] = 1 + sum(counts.get(id(x), 0) for x in built if type(x) is tuple)
        if counts[id(built)] > _MOST_NESTED_TUPLES:
            raise pickle.UnpicklingError("tuples are nested too deeply")

    return load


class _Unpickler(pickle._Unpickler):
    """The pure-Python unpickler: the C one sizes its memo by an index from the file."""

    dispatch = pickle._Unpickler.dispatch.copy()

    def __init__(self, file: IO[bytes], data_calls: Collection[str]) -> None:
        super().__init__(file, encoding="latin1")
        self.data_calls = data_calls
        self.nested_tuples: dict[int, int] = {}

    def find_class(self, module: str, name: str) -> type:
        module = _ALIASES.get(module, module)
        if (module, name) == ("collections", "OrderedDict"):
            return _Dict
        is_data = name in _DATA_CALLS.get(module, "").split()
        is_data = is_data or f"{module}.{name}" in self.data_calls
        return type("StandIn", (StandIn,), {"name": f"{module}.{name}", "is_data": is_data})

    def _load_bytearray8(self: Any) -> None:
        # The stock reader fills a buffer of the claimed size before it reads a byte.
        self.append(self.read(int.from_bytes(self.read(8), "little")))

    def get_extension(self, code: int) -> NoReturn:
        raise pickle.UnpicklingError(f"extension code {code}")

    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray8
    for opcode in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
        dispatch[opcode] = _with_nesting_limit(dispatch[opcode])


def unpickle(
    file: IO[bytes],
    persistent_load: Callable[[Any], Any] | None = None,
    data_calls: Collection[str] = (),
) -> Any:
    """The next pickle in `file`, as plain containers and stand-ins."""
    unpickler = _Unpickler(file, data_calls)
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign, assignment]
    return unpickler.load()


def fields(value: Any) -> dict[Any, Any]:
    """The entries of a dict, or those of a stand-in for a dict or a namespace. Else nothing."""
    if isinstance(value, StandIn):
        # A dict's entries come last among the arguments of a call that rebuilds it.
        holders = (value.items, *value.args[:1], *value.args[-1:], value.state)
        return next((holder for holder in holders if isinstance(holder, dict) and holder), {})
    return value if isinstance(value, dict) else {}
