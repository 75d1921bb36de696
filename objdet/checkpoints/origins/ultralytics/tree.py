"""Reading a pickled module's parts and settings, and refusing it by name if they are strange."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from torch import Tensor

from objdet.checkpoints.containers.modules import PickledModule
from objdet.errors import CheckpointError

T = TypeVar("T")
_REQUIRED: Any = object()
# Published models nest ten deep.
_DEEPEST = 32
_KNOWN_PACKAGES = ("ultralytics.nn.", "torch.nn.modules.")


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, int | float | str)


@dataclass(frozen=True)
class Module:
    """One pickled module, at the dotted `path` by which its tensors are known."""

    record: PickledModule
    path: str

    @property
    def kind(self) -> str:
        """Its class's name, which keeps its module if that is a stranger's."""
        name = self.record.kind
        return name.rpartition(".")[2] if name.startswith(_KNOWN_PACKAGES) else name

    @property
    def children(self) -> dict[str, "Module"]:
        if self.path.count(".") > _DEEPEST:
            raise CheckpointError("its modules are nested too deeply to be a detector's")
        prefix = f"{self.path}." if self.path else ""
        return {name: Module(child, prefix + name) for name, child in self.record.children.items()}

    def parts(self, required: str, optional: Iterable[str] = ()) -> list["Module"]:
        """The children of these names. Any other means that a fork has changed this class."""
        children, names = self.children, required.split()
        if missing := [name for name in names if name not in children]:
            self.refuse(f"lacks its part {missing[0]}")
        if surplus := sorted(children.keys() - {*names, *optional}):
            self.refuse(f"has an extra part, {surplus[0]}, as if from a fork of Ultralytics")
        return [children[name] for name in names]

    def get(self, name: str, kind: type[T], default: T = _REQUIRED) -> T:
        value = self.record.attributes.get(name, default)
        if not isinstance(value, kind):
            self.refuse(f"has no usable {name}")
        return value

    def setting(self, name: str, default: object = None) -> Any:
        """A plain value or a flat list of them, so it is safe to compare and to print."""
        value = self.record.attributes.get(name, default)
        if not all(map(is_plain, value if isinstance(value, tuple | list) else [value])):
            self.refuse(f"has no usable {name}")
        return value

    def side(self, name: str) -> int:
        """A setting that is the same for both axes."""
        value = self.setting(name)
        sides = set(value) if isinstance(value, tuple | list) else {value}
        if len(sides) != 1 or not isinstance(side := sides.pop(), int):
            self.refuse(f"has the {name} {value!r}")
        return side

    def require(self, **settings: object) -> None:
        """Refuse any other value. Old releases of PyTorch lack some settings."""
        for name, expected in settings.items():
            if (value := self.setting(name, expected)) != expected:
                self.refuse(f"has the {name} {value!r}")

    def find_tensor(self, name: str) -> Tensor | None:
        """In fp32, from its parameters, its buffers or its plain attributes."""
        tensor = self.record.tensors.get(name, self.record.attributes.get(name))
        if not isinstance(tensor, Tensor):
            return None
        tensor = tensor.float()
        if not tensor.isfinite().all():
            raise CheckpointError(f"the tensor {self.path}.{name} holds NaN or infinite values")
        return tensor

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A -1 in `shape` allows any size."""
        if (tensor := self.find_tensor(name)) is None:
            raise CheckpointError(f"the checkpoint lacks the tensor {self.path}.{name}")
        sizes = zip(shape, tensor.shape, strict=False)
        fits = all(found > 0 and size in (-1, found) for size, found in sizes)
        if tensor.ndim != len(shape) or not fits:
            self.refuse(f"has a {name} of the shape {list(tensor.shape)}")
        return tensor

    def refuse(self, problem: str) -> NoReturn:
        raise CheckpointError(
            f"its {self.kind[:100]} at {self.path or 'the root'} {problem}, "
            "which objdet does not run"
        )
