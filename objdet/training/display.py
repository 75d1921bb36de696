"""What a run shows on standard error: a line for each validation and, on a terminal, a bar."""

import statistics
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from objdet.checkpoints.parts import ModelParts
from objdet.training.batches import Batches
from objdet.training.schedule import Clock, Progress, Validation

_AVERAGED_STEPS = 20


class Display:
    def __init__(self, show: bool) -> None:
        self.console = Console(stderr=True, quiet=not show, markup=False, highlight=False)
        self.bar = bars.Progress(
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.description}"),
            console=self.console,
            disable=not (show and self.console.is_terminal),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
        )
        self.task = self.bar.add_task("starting", total=1)

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True, emoji=False)

    def begin(self, parts: ModelParts, batches: Batches, progress: Progress) -> None:
        self.say(
            f"Training {parts.name} on {len(batches.samples):,} images and {len(parts.labels):,} "
            f"classes, with {progress.validation_images:,} images to validate"
        )
        if progress.step:
            self.say(f"Resuming at step {progress.step:,}, {progress.done:.0%} of the way")

    def update(self, progress: Progress, clock: Clock) -> None:
        loss = statistics.fmean(progress.losses[-_AVERAGED_STEPS:])
        ap = f"{progress.history[-1].ap:.1f}" if progress.history else "-"
        left = max(0.0, min(clock.left, clock.seconds * (1 / progress.done - 1)))
        text = f"loss {loss:.3f}  AP {ap}  {_time(left)} left"
        self.bar.update(self.task, completed=progress.done, description=text)

    def report(self, point: Validation) -> None:
        self.say(
            f"{_time(point.seconds)}  epoch {point.epoch:.1f}  loss {point.loss:.3f}  {_aps(point)}"
        )

    def conclude(self, progress: Progress) -> None:
        best = progress.best
        assert best is not None
        size = f", image_size {progress.image_size}" if progress.image_size else ""
        self.say(f"Kept epoch {best.epoch:.1f}: {_aps(best)}, min_score {best.min_score:g}{size}")


def _aps(point: Validation) -> str:
    masks = "" if point.mask_ap is None else f"  mask AP {point.mask_ap:.1f}"
    return f"box AP {point.box_ap:.1f}{masks}"


def _time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
