"""From an origin's tensors to objdet's: keys renamed, BatchNorm folded, the background last."""

import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from objdet.checkpoints.keys import Keys, Rule, keys_of
from objdet.errors import CheckpointError
from objdet.models import build_network
from objdet.nn.layers import BatchNorm, ClassRows, Deconv, Layer
from objdet.specs import ModelSpec, Origin


class _Tensors:
    """Hands out a file's tensors, each checked, and knows which were never asked for."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.unread = dict(tensors)

    def find(self, key: str) -> Tensor:
        if key not in self.unread:
            raise CheckpointError(f"the checkpoint lacks the tensor {key}")
        return self.unread[key]

    def take(self, key: str, shape: Sequence[int]) -> Tensor:
        tensor = self.find(key)
        if list(tensor.shape) != list(shape):
            raise CheckpointError(
                f"the tensor {key} has the shape {list(tensor.shape)}, "
                f"but the architecture needs {list(shape)}"
            )
        tensor = self.unread.pop(key).detach()
        if not tensor.is_floating_point():
            return tensor
        tensor = tensor.float()
        if not tensor.sum().isfinite():
            raise CheckpointError(f"the tensor {key} holds NaN or infinite values")
        return tensor

    def refuse_surplus(self, ignored: str | None = None) -> None:
        surplus = [key for key in self.unread if not (ignored and re.match(ignored, key))]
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
    keys = keys_of(origin, spec, tensors)
    source = _Tensors(_respelt(tensors, keys))
    weights = {}
    for name, layer, rule in _layers(spec, keys):
        shape, rows = layer.original_shape, None
        if layer.class_rows is not None:
            count, rows = _class_rows(layer.class_rows, _leads(keys, name), spec.classes, kept)
            shape = (count, *shape[1:])
        outputs = shape[1] if isinstance(layer, Deconv) else shape[0]
        weight = source.take(f"{rule.prefix}.weight", shape).float()
        bias = weight.new_zeros(outputs)
        if layer.bias is not None and (rule.norm is None or rule.biased):
            bias = source.take(f"{rule.prefix}.bias", [outputs]).float()
        if rule.norm is not None:
            norm = _norm(source, rule.norm, outputs, spec.norm_eps, keys.optional_statistics)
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
    keys = keys_of(origin, spec, tensors)
    name, layout, rule = next(
        (name, layer.class_rows, rule)
        for name, layer, rule in _layers(spec, keys)
        if layer.class_rows is not None
    )
    key = f"{rule.prefix}.weight"
    shape = list(_Tensors(_respelt(tensors, keys)).find(key).shape)
    slots, rest = divmod(shape[0] if shape else 0, layout.groups)
    classes = slots - (layout.background or _leads(keys, name))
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


def _layers(spec: ModelSpec, keys: Keys) -> Iterator[tuple[str, Layer, Rule]]:
    for name, layer in build_network(spec).named_modules():
        if isinstance(layer, Layer):
            if (rule := keys.locate(name)) is None:
                raise CheckpointError(f"checkpoints of this origin have no layer for {name}")
            yield name, layer, rule


def _respelt(tensors: Mapping[str, Tensor], keys: Keys) -> dict[str, Tensor]:
    # DistributedDataParallel puts "module." before every key.
    renames = [(re.compile(old), new) for old, new in [(r"^module\.", ""), *keys.renames]]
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


def _leads(keys: Keys, layer: str) -> bool:
    return bool(keys.background_first and re.fullmatch(keys.background_first, layer))


def _class_rows(
    layout: ClassRows, background_first: bool, classes: int, kept: Sequence[int]
) -> tuple[int, Tensor]:
    """How many rows the original layer has, and which of them objdet's has, in order."""
    slots = classes + (layout.background or background_first)
    order = [index + background_first for index in kept]
    if layout.background:
        order += sorted(set(range(slots)) - set(order))
    rows = torch.arange(layout.groups * slots * layout.fields)
    return len(rows), rows.view(layout.groups, slots, layout.fields)[:, order].flatten()


def _norm(
    source: _Tensors, prefix: str, width: int, eps: float, optional_statistics: bool
) -> BatchNorm:
    weight, bias = (source.take(f"{prefix}.{part}", [width]) for part in ("weight", "bias"))
    statistics = [f"{prefix}.running_mean", f"{prefix}.running_var"]
    if optional_statistics and not any(key in source.unread for key in statistics):
        mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    else:
        mean, variance = (source.take(key, [width]) for key in statistics)
    norm = BatchNorm(weight, bias, mean, variance, eps)
    if not norm.gain.isfinite().all():
        raise CheckpointError(f"the tensor {statistics[1]} holds a variance of zero or less")
    return norm
