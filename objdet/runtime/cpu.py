"""The engine on the CPU, where a process may fork, and where activations share the C heap."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from objdet.models.base import Output
from objdet.options import Settings
from objdet.runtime import heap
from objdet.runtime.engine import Engine, Input
from objdet.runtime.forking import no_fork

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

    @property
    def splits_unfilled_batches(self) -> bool:
        """Each batch size is another shape, for which every layer compiles a kernel."""
        return self.batch_size > 1

    def prepare(self, pixels: NDArray[np.uint8], validation: bool = False) -> Input:
        with self.threading():
            return super().prepare(pixels, validation)

    def submit(self, inputs: Sequence[Input], settings: Settings) -> Callable[[], Output]:
        with no_fork(), memory_errors_as_on_a_gpu(), self.threading():
            wait = super().submit(inputs, settings)
            heap.trim_if_grown()
        return wait
