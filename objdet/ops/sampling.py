"""Bilinear sampling of channels-last maps, as weighted sums of their pixels."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F


def blend_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """For [n, taps] `rows` of a [pixels, channels] `table`, the n weighted sums."""
    weights = weights.to(table.dtype)
    if torch.compiler.is_compiling() or torch._C._get_tracing_state():
        # ONNX spells an embedding bag as a loop, and OpenVINO needs its table's size fixed.
        taps = zip(rows.unbind(1), weights.unbind(1), strict=True)
        return reduce(
            torch.add, (table.index_select(0, row) * share[:, None] for row, share in taps)
        )
    return F.embedding_bag(rows, table, per_sample_weights=weights, mode="sum")


def deformed_patches(features: Tensor, offsets: Tensor, stride: int, groups: int) -> Tensor:
    """Sample each output cell's displaced 3 x 3 patch, with zeros outside the map.

    `offsets` has dy and dx for every group and tap, and then, if modulated, a gate logit for each.
    The patches tile an NCHW map, so a 3 x 3 convolution of stride 3 finishes a deformable one.
    """
    batch, channels, height, width = features.shape
    rows, columns = offsets.shape[2:]
    device = features.device

    def by_tap(values: Tensor) -> Tensor:
        """To [batch, rows, tap row, columns, tap column, group, field]."""
        split = values.float().reshape(batch, groups, 3, 3, -1, rows, columns)
        return split.permute(0, 5, 2, 6, 3, 1, 4)

    def count(size: int, trailing: int) -> Tensor:
        return torch.arange(size, device=device).view(-1, *[1] * trailing)

    def taps(shift: Tensor, base: Tensor, size: int) -> tuple[Tensor, Tensor]:
        # Splitting the shift alone keeps positions exact where floats have few bits.
        whole = shift.floor()
        pixels = base + whole.long() + count(2, 0)
        weights = torch.cat([1 - (shift - whole), shift - whole], dim=-1)
        inside = (pixels >= 0) & (pixels < size)
        return pixels * inside, weights * inside

    shifts = by_tap(offsets[:, : 18 * groups])
    ys, y_weights = taps(shifts[..., :1], count(rows, 5) * stride + count(3, 4) - 1, height)
    xs, x_weights = taps(shifts[..., 1:], count(columns, 3) * stride + count(3, 2) - 1, width)
    if offsets.shape[1] > 18 * groups:
        y_weights = y_weights * by_tap(offsets[:, 18 * groups :]).sigmoid()

    line_starts = (count(batch, 6) * height + ys) * (width * groups) + count(groups, 1)
    samples = blend_rows(
        features.permute(0, 2, 3, 1).reshape(-1, channels // groups),
        (line_starts[..., None] + (xs * groups)[..., None, :]).reshape(-1, 4),
        (y_weights[..., None] * x_weights[..., None, :]).reshape(-1, 4),
    )
    return samples.view(batch, rows * 3, columns * 3, channels).permute(0, 3, 1, 2)
