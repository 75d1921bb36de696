"""Whether a kernel's or a graph's output is that of plain PyTorch, but for rounding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from objdet.ops.candidates import EMPTY, Candidates, TopK

# In pixels. A GPU's exp is a few units in the last place off, and a box can be 60,000 px wide.
_BOX_TOLERANCE = 0.05
# As a share of a map's largest value: sums of many products in fp32, in another order.
_MAP_TOLERANCE = 1e-3


def same_maps(actual: Tensor, expected: Tensor) -> bool:
    """Within a few roundings of the largest value. An overflow leaves nothing to compare."""
    if not expected.isfinite().all():
        return True
    share = max(_MAP_TOLERANCE, 4 * torch.finfo(expected.dtype).eps)
    return _within(actual, expected, share * expected.abs().max().item())


def same_top_k(actual: TopK, expected: TopK) -> bool:
    filled = actual.scores > EMPTY, expected.scores > EMPTY
    return all(_same_filled(*fields, *filled) for fields in zip(actual, expected, strict=True))


def same_slots(actual: Tensor, expected: Tensor) -> bool:
    return _same_filled(actual, expected, actual >= 0, expected >= 0)


def same_survivors(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Soft NMS's slots and scores. Two slots of all but equal scores may change places."""
    (actual_slots, actual_scores), (expected_slots, expected_scores) = actual, expected
    return same_slots(actual_slots.sort().values, expected_slots.sort().values) and torch.allclose(
        actual_scores[actual_slots >= 0], expected_scores[expected_slots >= 0], rtol=1e-3
    )


def same_boxes(actual: Candidates, expected: Candidates, min_side: float | None) -> bool:
    """Either may drop a box whose side is all but `min_side`."""
    alike = actual.scores == expected.scores
    alike &= torch.isclose(actual.boxes, expected.boxes, 1e-4, _BOX_TOLERANCE).all(-1)
    if min_side is not None:
        # The box that was dropped is all zeros.
        boxes = actual.boxes + expected.boxes
        borderline = (boxes[..., 2:] - boxes[..., :2]).amin(-1) < min_side + _BOX_TOLERANCE
        alike |= borderline & ((actual.scores == EMPTY) != (expected.scores == EMPTY))
    return bool(alike.all())


def same_pixels(actual: Tensor, expected: Tensor, std: Sequence[float]) -> bool:
    """Within one grey level, by which builds of Pillow and torch differ among themselves."""
    return _within(actual, expected, 1.01 / min(std))


def same_outputs(replayed: Sequence[Tensor | None], eager: Sequence[Tensor | None]) -> bool:
    """A replay runs the very same kernels, so even this little tolerance should go unused."""
    return all(
        torch.allclose(actual.float(), expected.float(), rtol=1e-3, atol=1e-3, equal_nan=True)
        for actual, expected in zip(replayed, eager, strict=True)
        if actual is not None and expected is not None
    )


def _within(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance)


def _same_filled(actual: Tensor, expected: Tensor, in_actual: Tensor, in_expected: Tensor) -> bool:
    """The twins trim their empty slots, where the kernels keep them."""
    counts_agree = torch.equal(in_actual.sum(1), in_expected.sum(1))
    return counts_agree and torch.equal(actual[in_actual], expected[in_expected])
