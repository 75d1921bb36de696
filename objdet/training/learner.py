"""A network that learns: which layers do, how fast, and in what precision."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from objdet.checkpoints.parts import ModelParts
from objdet.datasets.folder import some
from objdet.errors import ObjdetError
from objdet.models import build_network
from objdet.models.transformers import Transformers
from objdet.nn.backbones.base import Backbone
from objdet.nn.layers import Affine, Conv, Layer
from objdet.runtime import onednn
from objdet.training.batches import Batch
from objdet.training.losses import build_loss

_TRAINED_STAGES = 2
# Folding BatchNorm leaves each of a backbone's layers with a scale of its own. So its rate is the
# run's, times this, times the root mean square of its weights.
_BACKBONE_RATE = 8.0
_CLASS_RATE = 10.0
_MAX_GRADIENT_NORM = 0.1


class Learner:
    """With `bf16`, layers compute with 16-bit copies of the fp32 tensors that Adam updates."""

    def __init__(self, parts: ModelParts, device: torch.device, bf16: bool) -> None:
        self.start, self.device, self.bf16 = parts, device, bf16
        self.network = network = build_network(parts.spec)
        self.weights = {key: tensor.to(device, copy=True) for key, tensor in parts.weights.items()}
        # Each trained tensor, and what the network computes with in its place.
        self.copies: dict[Tensor, Tensor] = {}
        if isinstance(network, Transformers):
            network.load_unadapted(self.weights)
            groups = self._foreign_groups(network.to(device))
        else:
            network.load(self.weights)
            groups = self._own_groups(network.to(device))
        self.loss = build_loss(network, parts.spec).to(device)
        if extra := list(self.loss.parameters()):
            self.copies |= {tensor: tensor for tensor in extra}
            groups.append({"params": extra, "share": _CLASS_RATE})
        self.optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def step(self, batch: Batch, rate: float) -> float:
        """Learn from one batch, and return its loss."""
        images, sizes, targets, _ = batch
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            heads = self.loss.heads(images, sizes, targets)
            terms = self.loss(heads, sizes, targets, torch.default_generator)
        total = torch.stack(list(terms.values())).sum()
        if not total.isfinite():
            names = [name for name, term in terms.items() if not term.isfinite()]
            raise _not_finite(f"the loss ({', '.join(names)})", batch)
        total.backward()
        for tensor, copy in self.copies.items():
            if copy is not tensor:
                tensor.grad = None if copy.grad is None else copy.grad.float()
                copy.grad = None
        if not nn.utils.clip_grad_norm_(self.copies, _MAX_GRADIENT_NORM).isfinite():
            raise _not_finite("the gradient", batch)
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group["share"]
        self.optimiser.step()
        self.optimiser.zero_grad()
        self._update_copies()
        return total.item()

    def parts(self) -> ModelParts:
        """The model as it is now."""
        weights = {
            key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, tensor in self.weights.items()
        }
        return replace(self.start, weights=weights)

    def state(self) -> dict[str, Any]:
        return {
            "tensors": [tensor.detach() for tensor in self.copies],
            "loss": self.loss.state_dict(),
            "optimiser": self.optimiser.state_dict(),
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for tensor, saved in zip(self.copies, state["tensors"], strict=True):
            tensor.copy_(saved)
        self.loss.load_state_dict(state["loss"])
        self.optimiser.load_state_dict(state["optimiser"])
        self._update_copies()

    @torch.no_grad()
    def _update_copies(self) -> None:
        for tensor, copy in self.copies.items():
            if copy is not tensor:
                copy.copy_(tensor)

    def _own_groups(self, network: nn.Module) -> list[dict[str, Any]]:
        """One for each layer but the backbone's first ones, which run as they do in prediction."""
        backbone: Any = next(part for part in network.modules() if isinstance(part, Backbone))
        early = [getattr(backbone, "stem", None), *backbone.stages[:-_TRAINED_STAGES]]
        frozen = {layer for part in early if part is not None for layer in part.modules()}
        in_backbone, groups = set(backbone.modules()), []
        for name, layer in network.named_modules():
            if not isinstance(layer, Layer):
                continue
            dtype = torch.bfloat16 if self.bf16 and not layer.precise else torch.float32
            if layer not in frozen:
                share = _CLASS_RATE if layer.class_rows else 1.0
                if layer in in_backbone:
                    share = _backbone_share(layer.weight)
                if isinstance(layer, Conv) and layer.stride == 2:
                    layer.register_forward_pre_hook(_at_least_two_columns)
                groups.append({"params": self._trained(name, layer, dtype), "share": share})
                continue
            if self.device.type == "cpu" and isinstance(layer, Affine) and onednn.supports(dtype):
                layer.fused = onednn.fuse(layer, dtype)
            layer.weight, layer.bias = layer.weight.to(dtype), layer.bias.to(dtype)
        return groups

    def _trained(self, name: str, layer: Layer, dtype: torch.dtype) -> list[Tensor]:
        tensors = []
        for key, tensor in layer.named_buffers(recurse=False):
            if tensor.ndim == 4:
                tensor = tensor.to(memory_format=torch.channels_last)
            self.weights[f"{name}.{key}"] = tensor
            self.copies[tensor] = tensor.to(dtype).requires_grad_()
            setattr(layer, key, self.copies[tensor])
            tensors.append(tensor)
        return tensors

    def _foreign_groups(self, network: nn.Module) -> list[dict[str, Any]]:
        """transformers' own modules keep their BatchNorm, and autocast makes their copies."""
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)
        self.weights = dict(network.state_dict())
        groups = []
        for name, tensor in network.named_parameters():
            if tensor.requires_grad:
                share = 0.1 if "backbone" in name else _CLASS_RATE if _is_class(name) else 1.0
                self.copies[tensor] = tensor
                groups.append({"params": [tensor], "share": share})
        return groups


def _at_least_two_columns(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """oneDNN's bf16 weight gradient is garbage for a stride of 2 over one column.

    A column of zeros beside it leaves the output as it was.
    """
    x, *others = inputs
    return (nn.functional.pad(x, (0, 1)) if x.shape[-1] == 1 else x, *others)


def _is_class(name: str) -> bool:
    return "class" in name or "score_head" in name


def _backbone_share(weight: Tensor) -> float:
    return _BACKBONE_RATE * float(weight.square().mean().sqrt())


def _not_finite(what: str, batch: Batch) -> ObjdetError:
    return ObjdetError(
        f"{what} is not finite on {some(sample.path.name for sample in batch.samples)}: the "
        "network overflowed, as it does when learning_rate is too high or its weights do not suit "
        "its pre-processing"
    )
