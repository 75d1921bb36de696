"""From an origin's tensors to objdet's: keys renamed, BatchNorm folded, the background last."""

import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from objdet.checkpoints.keys import Keys, Location
from objdet.checkpoints.origin import Origin
from objdet.errors import CheckpointError
from objdet.models import build_network
from objdet.nn.layers import BatchNorm, ClassRows, Conv, Deconv, Layer, MapNorm
from objdet.specs import ModelSpec


class _Tensors:
    """Hands out a file's tensors, each checked, and knows which were never asked for."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def find(self, key: str) -> Tensor:
        if key not in self._tensors:
            raise CheckpointError(f"the checkpoint lacks the tensor {key}")
        return self._tensors[key]

    def take(self, key: str, shape: Sequence[int]) -> Tensor:
        tensor = self.find(key)
        if list(tensor.shape) != list(shape):
            raise CheckpointError(
                f"the tensor {key} has the shape {list(tensor.shape)}, "
                f"but the architecture needs {list(shape)}"
            )
        # Layers that share a tensor each get their own copy.
        tensor = tensor.detach().clone() if key in self._read else tensor.detach()
        self._read.add(key)
        if not tensor.is_floating_point():
            return tensor
        tensor = tensor.float()
        if not tensor.sum().isfinite():
            raise CheckpointError(f"the tensor {key} holds NaN or infinite values")
        return tensor

    def refuse_surplus(self, ignored: str | None = None) -> None:
        unread = [key for key in self._tensors if key not in self._read]
        surplus = [key for key in unread if not (ignored and re.match(ignored, key))]
        if surplus:
            others = f" (and {len(surplus) - 1} more)" if len(surplus) > 1 else ""
            raise CheckpointError(
                f"the architecture has no place for the tensor {surplus[0]}{others}"
            )


def convert(
    tensors: Mapping[str, Tensor],
    spec: ModelSpec,
    origin: Origin,
    kept: Sequence[int] | None = None,
) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Convert a checkpoint that `spec` describes, reporting only the classes `kept`, in order."""
    kept = range(spec.classes) if kept is None else kept
    keys = origin.keys(spec, tensors)
    source = _Tensors(_respelt(tensors, keys))
    weights = {}
    for name, layer, location in _layers(spec, keys):
        shape, rows = layer.original_shape, None
        if layer.class_rows is not None:
            count, rows = _class_rows(
                layer.class_rows, keys.has_background_first(name), spec.classes, kept
            )
            shape = (count, *shape[1:])
        outputs = shape[1] if isinstance(layer, Deconv) else shape[0]
        weight = source.take(f"{location.prefix}.weight", shape).float()
        bias = weight.new_zeros(outputs)
        if layer.bias is not None and location.biased:
            bias = source.take(f"{location.prefix}.bias", [outputs]).float()
        if location.norm is not None:
            norm = _norm(source, location, outputs, spec.norm_eps, keys.optional_statistics)
            weight, bias = norm.fold(weight, bias)
        if rows is not None:
            weight, bias = weight[rows], bias[rows]
        weight, bias = layer.from_original(weight, bias)
        weights[f"{name}.weight"] = weight.contiguous()
        if layer.bias is not None:
            weights[f"{name}.bias"] = bias
    source.refuse_surplus(keys.ignored)
    return spec.replace(classes=len(kept), unused_classes=spec.classes - len(kept)), weights


def count_classes(tensors: Mapping[str, Tensor], spec: ModelSpec, origin: Origin) -> int:
    """The number of classes that a file's classifier has, without a softmax's background."""
    keys = origin.keys(spec, tensors)
    name, layout, location = next(
        (name, layer.class_rows, location)
        for name, layer, location in _layers(spec, keys)
        if layer.class_rows is not None
    )
    key = f"{location.prefix}.weight"
    shape = list(_Tensors(_respelt(tensors, keys)).find(key).shape)
    slots, rest = divmod(shape[0] if shape else 0, layout.groups)
    classes = slots - int(layout.background or keys.has_background_first(name))
    if rest or classes < 1:
        raise CheckpointError(
            f"the tensor {key} has the shape {shape}, which fits no number of classes "
            f"at {layout.groups} anchors per cell"
        )
    return classes


def check_weights(spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
    """Raise unless `weights` are exactly the tensors of the network that `spec` describes."""
    source = _Tensors(weights)
    for key, tensor in build_network(spec).state_dict().items():
        source.take(key, tensor.shape)
    source.refuse_surplus()


def _layers(spec: ModelSpec, keys: Keys) -> Iterator[tuple[str, Layer, Location]]:
    for name, layer in build_network(spec).named_modules():
        if not isinstance(layer, Layer) or isinstance(layer, MapNorm):
            continue
        if (location := keys.locate(name)) is None:
            raise CheckpointError(f"checkpoints of this origin have no layer for {name}")
        if isinstance(layer, Conv) and layer.norm is not None and location.norm is not None:
            yield name, layer, location._replace(norm=None)
            yield f"{name}.norm", layer.norm, Location(location.norm)
        else:
            yield name, layer, location


def _respelt(tensors: Mapping[str, Tensor], keys: Keys) -> dict[str, Tensor]:
    renames = [(re.compile(old), new) for old, new in keys.renames]
    respelt: dict[str, Tensor] = {}
    for original, tensor in tensors.items():
        key = original
        for old, new in renames:
            key = old.sub(new, key)
        if key in respelt:
            raise CheckpointError(f"the checkpoint holds the tensor {key} under two spellings")
        if not key.endswith(".num_batches_tracked"):
            respelt[key] = tensor
    return respelt


def _class_rows(
    layout: ClassRows, background_first: bool, classes: int, kept: Sequence[int]
) -> tuple[int, Tensor]:
    """How many rows the original layer has, and which of them objdet's has, in order."""
    slots = classes + int(layout.background or background_first)
    order = [index + int(background_first) for index in kept]
    if layout.background or layout.unused:
        # A softmax still needs the other rows: they follow the kept ones.
        order += sorted(set(range(slots)) - set(order))
    rows = torch.arange(layout.groups * slots * layout.fields)
    return len(rows), rows.view(layout.groups, slots, layout.fields)[:, order].flatten()


def _norm(
    source: _Tensors, location: Location, width: int, eps: float, optional_statistics: bool
) -> BatchNorm:
    prefix, eps = location.norm, eps if location.eps is None else location.eps
    weight, bias = (source.take(f"{prefix}.{part}", [width]) for part in ("weight", "bias"))
    statistics = [f"{location.statistics or prefix}.running_{part}" for part in ("mean", "var")]
    if optional_statistics and not any(key in source for key in statistics):
        mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    else:
        mean, variance = (source.take(key, [width]) for key in statistics)
    norm = BatchNorm(weight, bias, mean, variance, eps)
    if not norm.gain.isfinite().all():
        raise CheckpointError(f"the tensor {statistics[1]} holds a variance of zero or less")
    return norm
