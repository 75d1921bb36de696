"""The OpenMP workers that PyTorch keeps for the calling thread. No other thread is affected."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_PAUSE = getattr(ctypes.pythonapi, "omp_pause_resource_all", None)
_SET_THREADS = getattr(ctypes.pythonapi, "omp_set_num_threads", None)
_SOFTLY = 1
_put_aside = threading.local()


def stop_workers() -> None:
    """PyTorch's next parallel operation starts new ones."""
    if _PAUSE is not None:
        _PAUSE(_SOFTLY)


def thread_count() -> int:
    """What the application allows, also inside `without_workers`."""
    return getattr(_put_aside, "count", None) or torch.get_num_threads()


@contextmanager
def without_workers() -> Iterator[None]:
    """For a reader, or between OpenVINO's stages, where restarting them takes a millisecond."""
    if _SET_THREADS is None or getattr(_put_aside, "count", None):
        yield
        return
    _put_aside.count = count = torch.get_num_threads()
    _SET_THREADS(1)
    try:
        yield
    finally:
        _SET_THREADS(count)
        _put_aside.count = None
