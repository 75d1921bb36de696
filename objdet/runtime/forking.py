"""Lets a process fork after it has loaded or run a model on the CPU.

A child has only the thread that forked. It would wait for ever on OpenMP's missing workers, and on
any lock that another thread held, in objdet or in the libraries below it. So a fork waits until no
other thread is loading or running a network, and then stops the workers. They return on next use.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from objdet.runtime import openmp

# Backends add what stops their own threads. These run while no network does.
before_fork: list[Callable[[], None]] = []

# A fork holds this from start to end, so no new work begins meanwhile.
_entrance = threading.RLock()
_work_ended = threading.Condition()
_working_threads: list[int] = []


@contextmanager
def no_fork() -> Iterator[None]:
    """Any number of threads may be inside at once, and another thread's fork waits for them."""
    thread = threading.get_ident()
    with nullcontext() if thread in _working_threads else _entrance:
        _working_threads.append(thread)
    try:
        yield
    finally:
        with _work_ended:
            _working_threads.remove(thread)
            _work_ended.notify_all()


def _prepare_to_fork() -> None:
    _entrance.acquire()
    with _work_ended:
        _work_ended.wait_for(lambda: set(_working_threads) <= {threading.get_ident()})
    openmp.stop_workers()
    for stop_threads in before_fork:
        stop_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_to_fork, after_in_parent=_entrance.release, after_in_child=_entrance.release
    )
