"""A progress bar on standard error, where that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(total: int | None, unit: str, *, show: bool) -> Iterator[Callable[[int], None]]:
    """A function to call with each number of items done. Without a total, no time left is shown."""
    if not (show and total != 0 and sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[rate]:.1f} " + unit + "/s"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=4,
    ) as bar:
        task_id = bar.add_task(unit, total=total, rate=0.0)
        task = bar.tasks[0]

        def advance(count: int) -> None:
            rate = (task.completed + count) / (task.elapsed or 1.0)
            bar.update(task_id, advance=count, rate=rate)

        yield advance
