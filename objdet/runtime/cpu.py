"""The engine on the CPU, where a process may fork, and where activations share the C heap."""

import ctypes
import mmap
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from objdet.models.base import Output
from objdet.options import Settings
from objdet.runtime.engine import Engine, Input
from objdet.runtime.forking import no_fork

# Only glibc has it.
_MALLOC_TRIM = getattr(ctypes.pythonapi, "malloc_trim", None) if sys.platform == "linux" else None
_MEMORY_PAGES = Path("/proc/self/statm")
_MAX_GROWTH_BYTES = 128 * 2**20
# PyTorch's words and OpenVINO's.
_NO_MEMORY = re.compile("can't allocate memory|not enough memory|Failed to allocate|bad_alloc")


@contextmanager
def memory_errors_as_on_a_gpu() -> Iterator[None]:
    """So that one handler serves both, such as that which splits a batch."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise torch.OutOfMemoryError(str(error)) from error
        raise


class CpuEngine(Engine):
    # What PyTorch's own operations run inside.
    threading: Callable[[], AbstractContextManager[object]] = nullcontext

    def prepare(self, pixels: NDArray[np.uint8], validation: bool = False) -> Input:
        with self.threading():
            return super().prepare(pixels, validation)

    def submit(self, inputs: Sequence[Input], settings: Settings) -> Callable[[], Output]:
        with no_fork(), memory_errors_as_on_a_gpu(), self.threading():
            wait = super().submit(inputs, settings)
            _HEAP.trim_if_grown()
        return wait


class _Heap:
    """Returns free memory to the system, which glibc does not once the heap is fragmented.

    Each new image shape leaves small cached kernels between the large activations, so the next
    ones no longer fit in the gaps. Trimmed pages are slow to get back, so this waits for growth.
    """

    def __init__(self) -> None:
        self.can_trim = _MALLOC_TRIM is not None and _MEMORY_PAGES.exists()
        # Taken one batch after a trim, so that it includes what a batch needs.
        self.baseline: int | None = None
        # glibc keeps freed blocks up to the size of the largest so far, if that is under 32 MB.
        # Until then it unmaps a small model's maps, and every image pays for fresh pages.
        np.empty(31 * 2**20, np.uint8)

    def trim_if_grown(self) -> None:
        if not (self.can_trim and _MALLOC_TRIM):
            return
        resident = int(_MEMORY_PAGES.read_bytes().split()[1]) * mmap.PAGESIZE
        baseline = self.baseline = min(resident, self.baseline or resident)
        if resident > baseline + _MAX_GROWTH_BYTES:
            _MALLOC_TRIM(ctypes.c_size_t(0))
            self.baseline = None


_HEAP = _Heap()
