"""Anchors from their indices, decoding, clipping and the size filter, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from objdet.ops.anchors import Grid
from objdet.ops.boxes import MAX_LOG_GROWTH
from objdet.ops.candidates import Candidates, TopK
from objdet.specs import BoxCoder

_BLOCK = 128


def decode(
    top: TopK, deltas: Tensor, references: Grid | Tensor, coder: BoxCoder, sizes: Tensor
) -> Candidates:
    batch, slots = top.indices.shape
    levels: tuple[tuple[float, ...], ...] | None
    if isinstance(references, Grid):
        # As floats: Triton compiles anew for integers that are 1 or a multiple of 16.
        levels = tuple(
            tuple(map(float, (at.per_cell, at.rows, at.columns, at.stride_x, at.stride_y)))
            for at in references.levels
        )
        table, offset, count = references.shapes, references.offset, 0
    else:
        levels, table, offset, count = None, references.contiguous(), 0.0, references.shape[1]
    scores = top.scores.new_empty(batch, slots)
    boxes = top.scores.new_empty(batch, slots, 4)
    unbounded = float(torch.finfo(torch.float32).max)
    _decode[triton.cdiv(slots, _BLOCK), batch](
        top.scores.contiguous(), top.indices.contiguous(), deltas.contiguous(), table,
        sizes.contiguous(), scores, boxes, slots, count, levels, offset, coder.scale, coder.shift,
        -MAX_LOG_GROWTH if coder.cap == "both" else -unbounded,
        unbounded if coder.cap == "none" else MAX_LOG_GROWTH,
        -unbounded if coder.min_side is None else coder.min_side,
        LEVELS=len(levels or ()), IN_CELL=coder.centre == "cell", CLIP=coder.clip, BLOCK=_BLOCK,
        BINS=coder.distance_bins, enable_fp_fusion=False,
    )  # fmt: skip
    return Candidates(scores, top.indices, top.classes, boxes)


@triton.jit
def _anchors(indices, shapes, levels, offset, LEVELS: tl.constexpr, BLOCK: tl.constexpr):
    """Centres, sizes and strides, each [BLOCK, 2] of x and y."""
    is_x = (tl.arange(0, 2) == 0)[None, :]
    places = tl.zeros([BLOCK, 2], tl.int32)
    strides = tl.zeros([BLOCK, 2], tl.float32)
    shape = tl.zeros([BLOCK], tl.int32)
    local = indices.to(tl.int32)
    first_shape = 0
    for index in tl.static_range(LEVELS):
        level = levels[index]
        per_cell = tl.cast(level[0], tl.int32)
        columns = tl.cast(level[2], tl.int32)
        here = local >= 0
        cell = (local // per_cell)[:, None]
        places = tl.where(here[:, None], tl.where(is_x, cell % columns, cell // columns), places)
        strides = tl.where(here[:, None], tl.where(is_x, level[3], level[4]), strides)
        shape = tl.where(here, first_shape + local % per_cell, shape)
        local -= tl.cast(level[1], tl.int32) * columns * per_cell
        first_shape += per_cell
    sizes = tl.load(shapes + shape[:, None] * 2 + tl.arange(0, 2)[None, :])
    return (places.to(tl.float32) + offset) * strides, sizes, strides


@triton.jit
def _from_deltas(
    deltas, inside, centre, size, stride, scale, shift, least_growth, most_growth,
    IN_CELL: tl.constexpr,
):  # fmt: skip
    """The low and the high corner, each [BLOCK, 2]."""
    axis = tl.arange(0, 2)[None, :]
    centre_delta = tl.load(deltas, inside[:, None], other=0).to(tl.float32)
    centre_delta = centre_delta * tl.where(axis == 0, scale[0], scale[1]) + tl.where(
        axis == 0, shift[0], shift[1]
    )
    growth = tl.load(deltas + 2, inside[:, None], other=0).to(tl.float32)
    growth = growth * tl.where(axis == 0, scale[2], scale[3])
    growth += tl.where(axis == 0, shift[2], shift[3])
    # Unlike minimum and maximum, these keep NaN.
    growth = tl.where(growth > most_growth, most_growth, growth)
    growth = tl.where(growth < least_growth, least_growth, growth)
    if IN_CELL:
        centre += tl.sigmoid(centre_delta) * stride
    else:
        centre += centre_delta * size
    half = 0.5 * (size * tl.exp(growth))
    return centre - half, centre + half


@triton.jit
def _distance(starts, inside, BINS: tl.constexpr):
    """The value itself, or the mean under a softmax over `BINS` values."""
    distance = tl.load(starts, inside, other=0).to(tl.float32)
    if BINS > 1:
        largest = distance
        for index in range(1, BINS):
            largest = tl.maximum(largest, tl.load(starts + index, inside, other=0).to(tl.float32))
        total, weighted = tl.zeros_like(largest), tl.zeros_like(largest)
        for index in range(BINS):
            share = tl.exp(tl.load(starts + index, inside, other=0).to(tl.float32) - largest)
            total += share
            weighted += share * index
        distance = weighted / total
    return distance


@triton.jit(do_not_specialize=["slots", "count"])
def _decode(
    top_scores, top_indices, deltas, table, sizes, scores, boxes, slots, count, levels, offset,
    scale, shift, least_growth, most_growth, min_side,
    LEVELS: tl.constexpr, IN_CELL: tl.constexpr, CLIP: tl.constexpr, BLOCK: tl.constexpr,
    BINS: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(1).to(tl.int64)
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = slot < slots
    place = image * slots + slot
    axis = tl.arange(0, 2)[None, :]
    fields = place[:, None] * 4 + axis
    rows = tl.load(top_indices + place, inside, other=0)

    if LEVELS > 0:
        centre, size, stride = _anchors(rows, table, levels, offset, LEVELS, BLOCK)
    else:
        corners = table + (image * count + rows)[:, None] * 4 + axis
        corner = tl.load(corners)
        size = tl.load(corners + 2) - corner
        centre = corner + 0.5 * size
        stride = size

    if BINS > 0:
        starts = deltas + (place[:, None] * 4 + axis) * BINS
        low = centre - _distance(starts, inside[:, None], BINS) * stride
        high = centre + _distance(starts + 2 * BINS, inside[:, None], BINS) * stride
    else:
        low, high = _from_deltas(
            deltas + fields, inside, centre, size, stride, scale, shift, least_growth, most_growth,
            IN_CELL,
        )  # fmt: skip

    good = (tl.abs(low) < float("inf")) & (tl.abs(high) < float("inf"))
    if CLIP:
        limit = tl.load(sizes + image * 2 + axis)
        low = tl.minimum(tl.maximum(low, 0.0), limit)
        high = tl.minimum(tl.maximum(high, 0.0), limit)
    usable = tl.min((good & (high - low > min_side)).to(tl.int32), 1) > 0
    score = tl.load(top_scores + place, inside, other=0)
    tl.store(scores + place, tl.where(usable, score, float("-inf")), inside)
    tl.store(boxes + fields, tl.where(usable[:, None], low, 0.0), inside[:, None])
    tl.store(boxes + fields + 2, tl.where(usable[:, None], high, 0.0), inside[:, None])
