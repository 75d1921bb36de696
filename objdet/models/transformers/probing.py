"""Checking a rewritten network against transformers' own, on the weights and size in use.

A setting that the rewrite does not know, or a change in transformers, then shows as a difference.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from objdet.models.transformers.rewrite import Rewrite, Twin
from objdet.nn.layers import Layer, magnitude, nchw, nhwc
from objdet.nn.stages import stages_of
from objdet.ops.resize import Size

# The largest difference that rounding explains, over the spread of the values.
_TOLERANCE = 0.005
# Enough to show a difference, since all queries' masks come from the same layers.
_CHECKED_MASKS = 16


class _FirstTopK(TorchFunctionMode):
    """Sees the cells' scores, and which cells become queries."""

    found: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.found is None and func in (torch.topk, Tensor.topk):
            self.found = args[0], result[1]
        return result


def probe_image(size: Size) -> Tensor:
    """NHWC noise, with blotches so that cells differ at every stride."""
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    blotches = F.interpolate(noise(1, 3, 12, 12, device="cpu"), size)
    return (nhwc(blotches) + noise(1, *size, 3, device="cpu") / 2).contiguous()


def probe(rewrite: Rewrite, original: Any, size: Size) -> dict[str, float]:
    """Raises a `ValueError` if the two differ. Gives the largest activation in each stage."""
    image = probe_image(size)
    twins = [module for module in rewrite.modules() if isinstance(module, Twin)]
    twinned = re.compile(f"({'|'.join({twin.twin_of for twin in twins})})$")
    states: list[Tensor] = []
    for module in original.modules():
        if twinned.search(type(module).__name__):
            module.register_forward_hook(lambda _, __, output: states.append(output))
    with _FirstTopK() as selection:
        expected = original(pixel_values=nchw(image))
    if selection.found is None or selection.found[1].shape != (1, rewrite.queries):
        raise ValueError("it selects its queries in another way")
    expected_scores, cells = selection.found

    magnitudes = dict.fromkeys(stages_of(rewrite), 0.0)

    def record(name: str, _: nn.Module, __: object, output: Tensor) -> None:
        magnitudes[name] = max(magnitudes[name], magnitude(output))

    def realign(twin: Twin, _: object, output: Tensor) -> Tensor:
        """The next block goes on from the original's state, so rounding cannot build up."""
        _compare(f"outputs of {twin.twin_of}", output, states[0])
        return states.pop(0)

    hooks = [twin.register_forward_hook(realign) for twin in twins]
    hooks += [
        layer.register_forward_hook(partial(record, name))
        for name, stage in stages_of(rewrite).items()
        for layer in stage.modules()
        if isinstance(layer, Layer)
    ]
    scores, features = rewrite.encode(image)
    _compare("cells' scores", scores, expected_scores)
    # The original's choice, since rounding alone can reorder cells of nearly equal scores.
    heads = rewrite.refine(features, cells)
    _compare("logits", heads.logits, expected.logits)
    _compare("boxes", heads.boxes, expected.pred_boxes)
    if heads.masks:
        queries = torch.arange(rewrite.queries, device="cpu")[:_CHECKED_MASKS]
        _compare("masks", heads.masks(queries[None]), expected.pred_masks[:, queries])
    for hook in hooks:
        hook.remove()
    return magnitudes


def _compare(name: str, actual: Tensor, expected: Tensor) -> None:
    spread = float(expected.nan_to_num(0, 0, 0).std(correction=0))
    if actual.shape != expected.shape or not actual.allclose(expected, 0, _TOLERANCE * spread):
        raise ValueError(f"its {name} differ")
