"""Telling at load whether a network could overflow, so that no prediction pays for a check.

fp32 and bf16 overflow at 3e38, and a sound network's values stay under about 1e5. Pixels are
bounded, and activations grow about in proportion to them, so a stage that is far from overflow on
noise is far from it on any photo. The weights are checked too, for layers that noise leaves idle.
"""

import torch
from torch import Tensor, nn

from objdet.nn.layers import Layer, magnitude
from objdet.nn.stages import Stage, stages_of

# Two stages in a row at this limit still leave a factor of 1e22.
_LIMIT = 1e8


def may_overflow(network: nn.Module) -> bool:
    """For a plain fp32 network on the CPU. Only its stages are looked at."""
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        return not all(map(_is_sound, stages_of(network).values()))


def _is_sound(stage: Stage) -> bool:
    # Every comparison with NaN is false, so NaN is unsound.
    layers = [module for module in stage.modules() if isinstance(module, Layer)]
    if not all(magnitude(tensor) < _LIMIT for layer in layers for tensor in layer.buffers()):
        return False
    if stage.largest_activation is not None:
        return stage.largest_activation < _LIMIT
    return all(largest < _LIMIT for largest in _magnitudes_on_noise(stage, layers))


def _magnitudes_on_noise(stage: Stage, layers: list[Layer]) -> list[float]:
    """Of each layer's output."""
    magnitudes: list[float] = []

    def record(_: nn.Module, __: object, output: Tensor) -> None:
        magnitudes.append(magnitude(output))

    hooks = [layer.register_forward_hook(record) for layer in layers]
    generator = torch.Generator().manual_seed(0)
    stage(
        *(
            torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            for shape in stage.example_shapes()
        )
    )
    for hook in hooks:
        hook.remove()
    return magnitudes
