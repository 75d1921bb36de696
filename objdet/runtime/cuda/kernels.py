"""The Triton kernels inside one network, each able to compare itself with its plain twin."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from torch import Tensor, nn
from torch.nn import functional as F

from objdet.nn.layers import Conv, DeformConv
from objdet.ops import Ops, sampling
from objdet.ops.activations import Activation, add_and_activate
from objdet.ops.candidates import Candidates, TopK
from objdet.runtime.cuda.agreement import (
    same_boxes,
    same_maps,
    same_slots,
    same_survivors,
    same_top_k,
)
from objdet.specs import BoxCoder

T = TypeVar("T")
Mode = Literal["kernels", "twins", "both"]

_PLAIN = Ops()
# Tensor cores take 16-bit channels eight at a time; cuDNN pads any other count on every call.
_CHANNEL_MULTIPLE = 8


class WrongKernelError(Exception):
    def __init__(self, kernel: str) -> None:
        super().__init__(f"the {kernel} kernel disagrees with plain PyTorch")


@dataclass
class SelfCheck:
    """Chooses what runs. Under `both`, a kernel that disagrees with its twin raises."""

    mode: Mode = "kernels"

    def guard(
        self, name: str, kernel: Callable[..., T], twin: Callable[..., T], same: Callable[..., bool]
    ) -> Callable[..., T]:
        def run(*arguments: Any) -> T:
            if self.mode != "both":
                return (kernel if self.mode == "kernels" else twin)(*arguments)
            # The twin goes first, since a kernel may overwrite its input.
            expected, actual = twin(*arguments), kernel(*arguments)
            if not same(actual, expected):
                raise WrongKernelError(name)
            return actual

        return run


def install_kernels(network: nn.Module, check: SelfCheck) -> Ops:
    """Give every convolution its kernels, and return the Triton operations."""
    # Imported here, since torch comes with Triton only on Linux.
    from objdet.ops.kernels import KERNELS, deform
    from objdet.ops.kernels.epilogue import epilogue

    finish_conv = check.guard("epilogue", epilogue, _plain_epilogue, same_maps)
    sample = check.guard(
        "deformable sampling", deform.deformed_patches, sampling.deformed_patches, same_maps
    )
    for layer in network.modules():
        if isinstance(layer, Conv):
            layer.fused = _FusedConv(layer, finish_conv)
        if isinstance(layer, DeformConv):
            layer.sample = sample

    def decode(top: TopK, deltas: Tensor, references: Any, coder: BoxCoder, sizes: Tensor) -> Any:
        same: Callable[[Candidates, Candidates], bool] = partial(
            same_boxes, min_side=coder.min_side
        )
        guarded = check.guard("box decoding", KERNELS.decode, _PLAIN.decode, same)
        return guarded(top, deltas, references, coder, sizes)

    return Ops(
        select=check.guard("selection", KERNELS.select, _PLAIN.select, same_top_k),
        select_per_class=check.guard(
            "selection", KERNELS.select_per_class, _PLAIN.select_per_class, same_top_k
        ),
        decode=decode,
        nms=check.guard("NMS", KERNELS.nms, _PLAIN.nms, same_slots),
        roi_align=check.guard("RoIAlign", KERNELS.roi_align, _PLAIN.roi_align, same_maps),
        soft_nms=check.guard("soft NMS", KERNELS.soft_nms, _PLAIN.soft_nms, same_survivors),
        static=True,
    )


def remove_kernels(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, Conv):
            layer.fused = None
        if isinstance(layer, DeformConv):
            layer.sample = sampling.deformed_patches


class _FusedConv:
    """cuDNN, then the epilogue. It does not point back to its layer, so `del model` frees both."""

    def __init__(self, layer: Conv, finish_conv: Callable[..., Tensor]) -> None:
        self.weight, self.bias, self.activation = layer.weight, layer.bias, layer.activation
        self.geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        self.finish_conv = finish_conv
        if layer.groups == 1 and (missing := -len(layer.weight) % _CHANNEL_MULTIPLE):
            channels_last = layer.weight.permute(0, 2, 3, 1)
            self.weight = F.pad(channels_last, (0, 0) * 3 + (0, missing)).permute(0, 3, 1, 2)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x = F.conv2d(x, self.weight, None, *self.geometry)
        return self.finish_conv(x, self.bias, residual, self.activation)


def _plain_epilogue(
    x: Tensor, bias: Tensor, residual: Tensor | None, activation: Activation
) -> Tensor:
    biased = x[:, : len(bias)] + bias.float()[:, None, None]
    return add_and_activate(biased, residual, activation).to(x.dtype)
