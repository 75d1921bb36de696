"""Selection by unique 64-bit keys: a score's bits above its inverted index.

Ties are therefore settled as in the twin, with no atomics and no list that could overflow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from objdet.ops.candidates import TopK

_BLOCK = 2048
_SHAPE_ARGUMENTS = ["count", "image_stride", "row_stride"]


def select(table: Tensor, thresholds: Tensor, k: int) -> TopK:
    _, rows, classes = table.shape
    best = None
    if k < rows and classes > 1:
        # The best k entries all lie in the k rows with the best maxima.
        best = _keys(table, thresholds, None, per_row=True).flatten(1).topk(k).values
    keys = _keys(table, thresholds, best, per_row=False).flatten(1)
    return _unpack(keys.topk(min(k, keys.shape[1])).values, classes)


def select_per_class(table: Tensor, thresholds: Tensor, k: int) -> TopK:
    _, rows, classes = table.shape
    keys = _keys(table, thresholds, None, per_row=False).transpose(1, 2)
    return _unpack(keys.topk(min(k, rows)).values.flatten(1), classes)


def _keys(table: Tensor, thresholds: Tensor, row_keys: Tensor | None, per_row: bool) -> Tensor:
    """A key for each entry, or for each row's best; of all rows, or those of `row_keys`."""
    if table.stride(2) != 1:
        table = table.contiguous()
    batch, rows, classes = table.shape
    count = rows if row_keys is None else row_keys.shape[1]
    keys = table.new_empty((batch, count, 1 if per_row else classes), dtype=torch.int64)
    across = min(triton.next_power_of_2(classes), 128)
    down = _BLOCK // across
    _write_keys[triton.cdiv(count, down), batch](
        table, thresholds, row_keys, keys, count, table.stride(0), table.stride(1),
        CLASSES=classes, PER_ROW=per_row, DOWN=down, ACROSS=across,
    )  # fmt: skip
    return keys


def _unpack(keys: Tensor, classes: int) -> TopK:
    keys = keys.contiguous()
    scores = torch.empty_like(keys, dtype=torch.float32)
    top = TopK(scores, torch.empty_like(keys), torch.empty_like(keys))
    _read_keys[(triton.cdiv(keys.numel(), _BLOCK),)](
        keys, *top, keys.numel(), CLASSES=classes, BLOCK=_BLOCK
    )
    return top


@triton.jit
def _flip(bits):
    """Between a float's bits and an integer that sorts as the float does; its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _key(scores, index):
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0.0 equals 0.0
    return (_flip(bits).to(tl.int64) << 32) | (0x7FFFFFFF - index).to(tl.int64)


@triton.jit
def _index(keys):
    return 0x7FFFFFFF - (keys & 0x7FFFFFFF)


@triton.jit(do_not_specialize=_SHAPE_ARGUMENTS)
def _write_keys(
    table, thresholds, row_keys, keys, count, image_stride, row_stride,
    CLASSES: tl.constexpr, PER_ROW: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(1).to(tl.int64)
    slots = tl.program_id(0).to(tl.int64) * DOWN + tl.arange(0, DOWN)
    inside = slots < count
    rows = slots
    if row_keys is not None:
        rows = _index(tl.load(row_keys + image * count + slots, inside, other=0))
    starts = table + image * image_stride + rows * row_stride

    best = tl.full([DOWN], float("-inf"), tl.float32)
    for first in range(0, CLASSES, ACROSS):
        columns = first + tl.arange(0, ACROSS)
        present = inside[:, None] & (columns < CLASSES)[None, :]
        scores = tl.load(starts[:, None] + columns[None, :], present, other=0).to(tl.float32)
        threshold = tl.load(thresholds + columns, columns < CLASSES, other=0)
        eligible = present & (scores > threshold[None, :])
        scores = tl.where(eligible, scores, float("-inf"))
        if PER_ROW:
            best = tl.maximum(best, tl.max(scores, 1))
        else:
            places = (image * count + slots)[:, None] * CLASSES + columns[None, :]
            entries = rows[:, None] * CLASSES + columns[None, :]
            tl.store(keys + places, _key(scores, entries), present)
    if PER_ROW:
        tl.store(keys + image * count + slots, _key(best, rows), inside)


@triton.jit(do_not_specialize=["count"])
def _read_keys(keys, scores, rows, classes, count, CLASSES: tl.constexpr, BLOCK: tl.constexpr):
    slots = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = slots < count
    key = tl.load(keys + slots, inside, other=0)
    score = _flip((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    entry = tl.where(score > float("-inf"), _index(key), 0)
    tl.store(scores + slots, score, inside)
    tl.store(rows + slots, entry // CLASSES, inside)
    tl.store(classes + slots, entry % CLASSES, inside)
