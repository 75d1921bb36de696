"""RoIAlign (He et al., 2017, "Mask R-CNN") over a whole pyramid."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from objdet.ops.sampling import blend_rows
from objdet.specs import Pooler

# Bounds the work for a box far larger than any image, which only an unclipped coder can give.
MAX_SAMPLES = 256


class _Group(NamedTuple):
    """Some boxes of one level, with the [bins, taps] pixels and weights that they pool."""

    level: int
    members: Tensor
    pixels: Tensor
    weights: Tensor


def pyramid_levels(boxes: Tensor, pooler: Pooler) -> Tensor:
    """The level that each of [..., 4] boxes pools from."""
    area = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    levels = torch.zeros_like(area, dtype=torch.int64)
    for level in range(1, pooler.levels):
        levels = levels + (area >= (pooler.finest_size * 2**level) ** 2)
    return levels


def roi_align(maps: Sequence[Tensor], boxes: Tensor, pooler: Pooler, finest_stride: int) -> Tensor:
    """Pool [batch, n, 4] boxes from NHWC `maps` into [batch * n, size, size, channels]."""
    images = torch.arange(len(boxes), device=boxes.device).repeat_interleave(boxes.shape[1])
    boxes = boxes.flatten(0, 1)
    levels = pyramid_levels(boxes, pooler)
    boxes = boxes / (finest_stride << levels[:, None]) - (0.5 if pooler.aligned else 0.0)
    bins = boxes[:, 2:] - boxes[:, :2]
    # CUDA divides by a Python number inexactly, which would change how many samples a bin takes.
    bins = (bins if pooler.aligned else bins.clamp(min=1)) / torch.full_like(bins, pooler.size)
    samples = torch.full_like(bins, pooler.sampling_ratio) if pooler.sampling_ratio else bins.ceil()
    samples = samples.clamp(0, MAX_SAMPLES)

    heights, widths = levels.new_tensor([level.shape[1:3] for level in maps])[levels].T
    xs, x_weights = _taps(boxes[:, 0], bins[:, 0], samples[:, 0], widths, pooler.size)
    ys, y_weights = _taps(boxes[:, 1], bins[:, 1], samples[:, 1], heights, pooler.size)
    ys = (ys + (images * heights)[:, None, None]) * widths[:, None, None]

    # Boxes that share a level and a sample count pool in one call, with no padded taps.
    kinds, kind_of = torch.cat([levels[:, None], 2 * samples.long().clamp(min=1)], 1).unique(
        dim=0, return_inverse=True
    )

    def groups() -> Iterator[_Group]:
        for kind, (level, across, down) in enumerate(kinds.tolist()):
            members = (kind_of == kind).nonzero()[:, 0]
            pixels = ys[members, :, None, :down, None] + xs[members, None, :, None, :across]
            weights = y_weights[members, :, None, :down, None]
            weights = weights * x_weights[members, None, :, None, :across]
            taps = across * down
            yield _Group(level, members, pixels.reshape(-1, taps), weights.reshape(-1, taps))

    channels = maps[0].shape[-1]
    tables = [level.reshape(-1, channels) for level in maps]
    shape = len(boxes), pooler.size**2 * channels
    if any(table.requires_grad for table in tables):
        pooled = _add_by_level(maps[0].new_zeros(shape), tables, groups())
    else:
        pooled = maps[0].new_empty(shape)
        for level, members, pixels, weights in groups():
            blended = blend_rows(tables[level], pixels, weights)
            pooled.index_copy_(0, members, blended.view(len(members), -1))
    return pooled.view(-1, pooler.size, pooler.size, channels)


def _add_by_level(pooled: Tensor, tables: Sequence[Tensor], groups: Iterable[_Group]) -> Tensor:
    """Each call's backward pass fills a whole level's gradient, so a level gets only one."""
    for level, own in groupby(groups, attrgetter("level")):
        _, members, pixels, weights = zip(*own, strict=True)
        taps = torch.cat([part.new_full((len(part),), part.shape[1]) for part in pixels])
        blended = F.embedding_bag(
            torch.cat([part.flatten() for part in pixels]),
            tables[level],
            offsets=taps.cumsum(0) - taps,
            per_sample_weights=torch.cat([part.flatten() for part in weights]).to(pooled.dtype),
            mode="sum",
        )
        pooled.index_add_(0, torch.cat(members), blended.view(-1, pooled.shape[1]))
    return pooled


def _taps(
    start: Tensor, bin_size: Tensor, samples: Tensor, length: Tensor, bins: int
) -> tuple[Tensor, Tensor]:
    """Along one axis, the two pixels and weights of each sample: [boxes, bins, 2 * samples]."""
    sample = torch.arange(max(1, int(samples.max())), dtype=start.dtype, device=start.device)
    start, bin_size, samples, length = (
        field[:, None, None] for field in (start, bin_size, samples, length)
    )
    divisor = samples.clamp(min=1)
    bin_start = start + torch.arange(bins, device=start.device)[:, None] * bin_size
    position = bin_start + (sample + 0.5) * bin_size / divisor
    share = ((sample < samples) & (position >= -1) & (position <= length)) / divisor
    position = torch.minimum(position.clamp(min=0), length - 1)
    low, fraction = position.long(), position.frac()
    pixels = torch.stack([low, torch.minimum(low + 1, length - 1)], dim=-1)
    weights = torch.stack([(1 - fraction) * share, fraction * share], dim=-1)
    return pixels.flatten(2), weights.flatten(2)
