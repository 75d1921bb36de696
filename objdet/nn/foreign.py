"""Giving a network that another library built the layers and stages that objdet's runtimes tune.

One probing run shows which norm and ReLU follow each convolution, and what each stage is passed.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from objdet.nn.layers import Affine, BatchNorm, Conv, Layer, Linear, magnitude, nchw, nhwc
from objdet.nn.stages import Stage

# The heavy parts that tolerate 16 bits. Decoders, which refine coordinates, do not.
_STAGES = r"Backbone|FeatureListNet|HybridEncoder|ScaleProjector|SegmentationBlock|YolosLayer"
# Those known to make no tensor on the host and to read none back.
_REPLAYABLE = r"ResNetBackbone|HGNetV2Backbone|RfDetrDinov2Backbone"


@dataclass(frozen=True)
class _Nest:
    """A nested value with holes where its tensors were. Outside it, maps are NHWC."""

    tree: pytree.TreeSpec
    leaves: list[Any]
    shapes: list[list[int]]

    @staticmethod
    def of(value: Any) -> "_Nest":
        leaves, tree = pytree.tree_flatten(value)
        holes = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return _Nest(tree, holes, [list(tensor.shape) for tensor in _tensors(value)])

    def fill(self, tensors: Iterator[Tensor]) -> Any:
        leaves = [
            _arranged(next(tensors), nchw) if leaf is Tensor else leaf for leaf in self.leaves
        ]
        return pytree.tree_unflatten(leaves, self.tree)


def _tensors(value: Any) -> list[Tensor]:
    return [_arranged(leaf, nhwc) for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _arranged(tensor: Tensor, layout: Callable[[Tensor], Tensor]) -> Tensor:
    return layout(tensor) if tensor.ndim == 4 else tensor


class _ForeignStage(Stage):
    def __init__(self, module: nn.Module, arguments: _Nest, fixed_size: bool) -> None:
        super().__init__()
        self.module, self.arguments = module, arguments
        self.replayable = bool(re.search(_REPLAYABLE, type(module).__name__))
        self.input_shapes = [
            [-1, *(side if fixed_size else -1 for side in sides), channels]
            for _, *sides, channels in arguments.shapes
        ]

    def example_shapes(self) -> list[list[int]]:
        return self.arguments.shapes

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        dtype = next(layer.bias.dtype for layer in self.modules() if isinstance(layer, Layer))
        args, kwargs = self.arguments.fill(iter(inputs))
        narrow = dtype != torch.float32
        with torch.autocast(inputs[0].device.type, dtype if narrow else None, narrow, False):
            return tuple(_tensors(self.module(*args, **kwargs)))


class _Splice(nn.Module):
    """Speaks the replaced module's nested values on one side, and a stage's tuples on the other."""

    def __init__(self, stage: Stage, result: _Nest) -> None:
        super().__init__()
        self.stage, self.result = stage, result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.result.fill(x.float() for x in self.stage(*_tensors((args, kwargs))))


class _Probe:
    """Hooks that watch one run."""

    def __init__(self) -> None:
        self.calls: Counter[nn.Module] = Counter()
        self.arguments: dict[nn.Module, _Nest] = {}
        self.results: dict[nn.Module, _Nest] = {}
        self.follower: dict[nn.Module, nn.Module] = {}
        self.magnitudes: dict[nn.Module, float] = {}
        self._last: tuple[nn.Module, Tensor, int] | None = None

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.calls[module] += 1
        if _is_stage(module):
            self.arguments[module] = _Nest.of((args, kwargs))
        if self._last and (_is_norm(module) or isinstance(module, nn.ReLU)):
            maker, tensor, version = self._last
            if args and args[0] is tensor and tensor._version == version:
                self.follower[maker] = module

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if _is_stage(module):
            self.results[module] = _Nest.of(output)
        if self._last and self.follower.get(self._last[0]) is module and output is not args[0]:
            # If anything else reads this tensor, the run ends in NaN, and nothing is fused.
            args[0].fill_(torch.nan)
        if _is_plain(module) or _is_norm(module):
            self._last = module, output, output._version
            # This passes over the NaN made above. An overflow shows first as a huge number.
            self.magnitudes[module] = max(self.magnitudes.get(module, 0.0), magnitude(output))

    def sole_follower(self, module: nn.Module) -> nn.Module | None:
        follower = self.follower.get(module)
        return follower if follower and self.calls[module] == self.calls[follower] == 1 else None


def adapt(model: nn.Module, run: Callable[[], Tensor], fixed_size: bool) -> None:
    """Rewrite `model` in place. `run` calls it once, and returns one of its final tensors."""
    probe = _Probe()
    hooks = [m.register_forward_pre_hook(probe.before, with_kwargs=True) for m in model.modules()]
    hooks += [module.register_forward_hook(probe.after) for module in model.modules()]
    with torch.inference_mode(False), torch.no_grad():
        if run().isnan().any():
            probe.follower.clear()
    for hook in hooks:
        hook.remove()

    stages = list(_outermost_stages(model, probe))
    narrow = {module for stage in stages for module in stage.modules()}
    swaps: dict[nn.Module, nn.Module] = {}
    for module in filter(_is_plain, probe.calls):
        swaps |= _own_layer(module, probe, precise=module not in narrow)
    for module in stages:
        stage = _ForeignStage(module, probe.arguments[module], fixed_size)
        stage.largest_activation = max(probe.magnitudes.get(m, 0.0) for m in module.modules())
        swaps[module] = _Splice(stage, probe.results[module])
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in swaps:
                setattr(parent, name, swaps[child])


def _outermost_stages(module: nn.Module, probe: _Probe) -> Iterator[nn.Module]:
    for child in module.children():
        if child in probe.results and probe.calls[child] == 1:
            yield child
        else:
            yield from _outermost_stages(child, probe)


def _is_stage(module: nn.Module) -> bool:
    return bool(re.search(f"({_STAGES})$", type(module).__name__))


def _is_norm(module: nn.Module) -> bool:
    return type(module) is nn.BatchNorm2d or type(module).__name__.endswith("FrozenBatchNorm2d")


def _is_plain(module: nn.Module) -> bool:
    """Whether one of objdet's layers computes the same."""
    if type(module) is not nn.Conv2d:
        return type(module) is nn.Linear
    pairs = module.kernel_size, module.stride, module.padding, module.dilation
    return module.padding_mode == "zeros" and all(len(set(pair)) == 1 for pair in pairs)


def _own_layer(module: Any, probe: _Probe, precise: bool) -> dict[nn.Module, nn.Module]:
    """The replacements for a layer and for the followers that it absorbs."""
    weight = module.weight.detach()
    bias = weight.new_zeros(len(weight)) if module.bias is None else module.bias.detach()
    layer: Affine = Linear(weight.shape[1], len(weight))
    if isinstance(module, nn.Conv2d):
        layer = Conv(
            module.in_channels,
            module.out_channels,
            module.kernel_size[0],
            stride=module.stride[0],
            padding=int(module.padding[0]),
            dilation=module.dilation[0],
            groups=module.groups,
        )
    swaps: dict[nn.Module, nn.Module] = {module: layer}
    follower: Any = probe.sole_follower(module)
    if follower is not None and _is_norm(follower):
        affine = follower.weight.detach(), follower.bias.detach()
        eps = getattr(follower, "eps", 1e-5)
        norm = BatchNorm(*affine, follower.running_mean, follower.running_var, eps)
        weight, bias = norm.fold(weight, bias)
        swaps[follower] = nn.Identity()
        follower = probe.sole_follower(follower)
    if isinstance(follower, nn.ReLU):
        layer.activation, swaps[follower] = "relu", nn.Identity()
    layer.weight, layer.bias, layer.precise = weight, bias, precise
    # transformers asks a module's parameters for its device, and objdet's layers have only buffers.
    layer.register_parameter("placeholder", nn.Parameter(weight.new_empty(0), requires_grad=False))
    return swaps
