"""Resizing, normalising and padding an image in one kernel, with each filter's own arithmetic."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from objdet.ops.resize import Normaliser, Size
from objdet.ops.taps import PILLOW_BITS, antialiased_taps, two_taps

BLOCK = 1024


class ResizePlan(NamedTuple):
    """`table` holds a pixel and a weight for each tap: the rows' [taps, height], then the columns'.

    Both are whole numbers below 2**24, or plain weights, so one fp32 tensor holds them exactly.
    """

    table: Tensor
    size: Size
    row_taps: int
    column_taps: int
    filter: str


@lru_cache(maxsize=256)
def plan_resize(old: Size, new: Size, filter: str) -> ResizePlan:
    """The plan on the host. Only the bilinear filters can change the size."""
    if old == new:
        filter = "float"
    if filter in ("float", "opencv"):
        rows = two_taps(old[0], new[0], hold_edges=False, fixed_point=filter == "opencv")
        columns = two_taps(old[1], new[1], hold_edges=True, fixed_point=filter == "opencv")
    else:
        assert filter != "bicubic"
        rows = antialiased_taps(old[0], new[0], short_weights=filter == "torch")
        columns = antialiased_taps(old[1], new[1], short_weights=filter == "torch")
    table = np.concatenate([np.stack(taps, -1).ravel() for taps in (rows, columns)])
    on_host = torch.from_numpy(table.astype(np.float32))
    return ResizePlan(on_host, new, len(rows[0]), len(columns[0]), filter)


def preprocess(
    image: Tensor, plan: ResizePlan, corner: Size, normaliser: Normaliser, out: Tensor
) -> Tensor:
    """Fill a contiguous [height, width, 3] `out` with a `uint8` image at `corner`, padded."""
    _preprocess[(triton.cdiv(out.numel(), BLOCK),)](
        image.contiguous(), plan.table, normaliser.statistics, out, out.numel(), out.shape[1],
        image.shape[1], *plan.size, *corner, plan.row_taps, plan.column_taps,
        FLOAT=plan.filter == "float", OPENCV=plan.filter == "opencv", BITS=PILLOW_BITS,
        FLIP=normaliser.flip, BLOCK=BLOCK, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit
def _tap(table, entries, inside):
    pixels = tl.load(table + entries * 2, inside, other=0).to(tl.int32)
    return pixels, tl.load(table + entries * 2 + 1, inside, other=0)


@triton.jit
def _to_byte(total, BITS: tl.constexpr):
    return tl.minimum((total + (1 << (BITS - 1))) >> BITS, 255)


@triton.jit(
    do_not_specialize=[
        "out", "count", "padded_width", "old_width", "height", "width", "top", "left",
        "row_taps", "column_taps",
    ]
)  # fmt: skip
def _preprocess(
    image, table, statistics, out, count, padded_width, old_width, height, width,
    top, left, row_taps, column_taps,
    FLOAT: tl.constexpr, OPENCV: tl.constexpr, BITS: tl.constexpr, FLIP: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channel = places % 3
    x = places // 3 % padded_width - left
    y = places // 3 // padded_width - top
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    source_channel = 2 - channel if FLIP else channel

    total = tl.zeros([BLOCK], tl.float32 if FLOAT else tl.int32)
    down = tl.zeros([], tl.int32)
    while down < row_taps:
        row, row_weight = _tap(table, down * height + y, inside)
        line = tl.zeros([BLOCK], tl.float32 if FLOAT else tl.int32)
        across = tl.zeros([], tl.int32)
        while across < column_taps:
            column, weight = _tap(table, row_taps * height + across * width + x, inside)
            pixel = tl.load(
                image + (row * old_width + column) * 3 + source_channel, inside, other=0
            )
            line += pixel.to(line.dtype) * weight.to(line.dtype)
            across += 1
        if FLOAT:
            total += line * row_weight
        elif OPENCV:
            total += ((line >> 4) * row_weight.to(tl.int32)) >> 16
        else:
            total += _to_byte(line, BITS) * row_weight.to(tl.int32)
        down += 1
    if OPENCV:
        total = (total + 2) >> 2
    elif not FLOAT:
        total = _to_byte(total, BITS)

    centred = total.to(tl.float32) - tl.load(statistics + channel)
    values = tl.div_rn(centred, tl.load(statistics + 3 + channel))
    padding = tl.load(statistics + 6 + channel)
    tl.store(out + places, tl.where(inside, values, padding), places < count)
