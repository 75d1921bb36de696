"""Reading ahead, grouping by shape and restoring order, all in bounded memory."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def until_failure(items: Iterable[T], failures: list[Exception]) -> Iterator[T]:
    """Ends where `items` raises, so that what was read ahead can be finished first."""
    try:
        yield from items
    except Exception as failure:
        failures.append(failure)


def finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def in_order(futures: Iterable[Future[T]], ahead: int) -> Iterator[T]:
    """Each result in turn, with at most `ahead` more futures started.

    A finished result never waits for the next input, which may be a camera's next frame.
    """
    pending: deque[Future[T]] = deque()
    for future in futures:
        pending.append(future)
        while pending and (len(pending) > ahead or pending[0].done()):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def group(
    items: Iterable[T], key: Callable[[T], Hashable | None], size: int, window: int
) -> Iterator[list[T]]:
    """Batches of up to `size` items with one key; an item whose key is None goes alone.

    A batch is let go unfilled once `window` items have come since its first.
    """
    waiting: dict[Hashable, tuple[int, list[T]]] = {}
    for position, item in enumerate(items):
        if (kind := key(item)) is None:
            yield [item]
        else:
            _, batch = waiting.setdefault(kind, (position, []))
            batch.append(item)
            if len(batch) >= size:
                yield waiting.pop(kind)[1]
        oldest = next(iter(waiting), None)
        if oldest is not None and position - waiting[oldest][0] >= window:
            yield waiting.pop(oldest)[1]
    yield from (batch for _, batch in waiting.values())


def reorder(batches: Iterable[Iterable[tuple[int, T]]]) -> Iterator[T]:
    """The values by their positions, which count from 0."""
    early: dict[int, T] = {}
    due = 0
    for batch in batches:
        early.update(batch)
        while due in early:
            yield early.pop(due)
            due += 1
