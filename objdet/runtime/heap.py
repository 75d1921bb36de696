"""Living with glibc's allocator, from which the CPU's activations come."""

import ctypes
import math
import mmap
import sys
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# glibc unmaps a freed block of over 32 MB, and shrinks a heap that ends in twice that much. Fresh
# pages cost as much as the layer that fills them, so large maps are recycled here.
LARGE_BYTES = 12 * 2**20
_MAX_SPARE_BYTES = 256 * 2**20
_spare_blocks: dict[int, NDArray[np.uint8]] = {}
# Only glibc has it.
_MALLOC_TRIM = getattr(ctypes.pythonapi, "malloc_trim", None) if sys.platform == "linux" else None
_MEMORY_PAGES = Path("/proc/self/statm")
_MAX_GROWTH_BYTES = 64 * 2**20
_SECONDS_BETWEEN_LOOKS, _BASELINE_LOOKS = 0.1, 6
_ALIGNMENT = 64


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor that does not fragment the heap and, if it is large, seldom needs fresh pages.

    glibc frees slivers on both sides of PyTorch's aligned blocks. A new shape's kernel is cached
    in them, and the block can then never merge or be reused. NumPy's leave no slivers.
    """
    size = math.prod(shape) * dtype.itemsize
    is_large = size >= LARGE_BYTES
    block = _borrow(size + _ALIGNMENT) if is_large else np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    aligned = block[start : start + size]
    if is_large:
        weakref.finalize(aligned, _give_back, block).atexit = False
    return torch.from_numpy(aligned).view(dtype).view(*shape)


def _borrow(size: int) -> NDArray[np.uint8]:
    """The smallest spare block that fits; or else a new one, in place of the largest spare."""
    # A finalizer may run at any time, so there is no lock. Taking from a dict is atomic.
    spares = sorted((len(block), key) for key, block in _spare_blocks.copy().items())
    for length, key in spares:
        if length >= size and (block := _spare_blocks.pop(key, None)) is not None:
            return block
    if spares:
        _spare_blocks.pop(spares[-1][1], None)
    # The next image may be a little larger, and pages cost nothing until they are touched.
    return np.empty(size + size // 8, np.uint8)


def _give_back(block: NDArray[np.uint8]) -> None:
    if len(block) + sum(map(len, _spare_blocks.copy().values())) <= _MAX_SPARE_BYTES:
        _spare_blocks[id(block)] = block


class _Heap:
    """Returns free memory to the system, which glibc does not once the heap is fragmented.

    Each new image shape leaves small cached kernels between the large activations, so the next
    ones no longer fit in the gaps. Trimmed pages are slow to get back, so this waits for growth.
    """

    def __init__(self) -> None:
        self.can_trim = _MALLOC_TRIM is not None and _MEMORY_PAGES.exists()
        # The most over the first looks after a trim, so that it includes what batches need.
        self.baseline, self.looks = 0, 0
        self.next_look = 0.0
        self.is_fragmenting = False
        # glibc keeps freed blocks up to the size of the largest so far. Until then it unmaps
        # a small model's maps, and every image pays for fresh pages.
        np.empty(31 * 2**20, np.uint8)

    def note_fragmentation(self) -> None:
        """Yet another shape's kernels were cached, so growth is now waste and not need."""
        self.is_fragmenting = True

    def trim_if_grown(self) -> None:
        if not (self.can_trim and _MALLOC_TRIM) or time.monotonic() < self.next_look:
            return
        self.next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        resident = int(_MEMORY_PAGES.read_bytes().split()[1]) * mmap.PAGESIZE
        self.looks += 1
        may_rise = self.looks <= (1 if self.is_fragmenting else _BASELINE_LOOKS)
        self.baseline = (max if may_rise else min)(self.baseline, resident)
        self.is_fragmenting = False
        if resident > self.baseline + _MAX_GROWTH_BYTES:
            _MALLOC_TRIM(ctypes.c_size_t(0))
            self.baseline, self.looks = 0, 0


_heap = _Heap()
note_fragmentation, trim_if_grown = _heap.note_fragmentation, _heap.trim_if_grown
