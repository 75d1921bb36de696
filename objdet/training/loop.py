"""The one loop that trains every family."""

import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from objdet.checkpoints.parts import ModelParts
from objdet.checkpoints.saved import save_model
from objdet.datasets import Dataset
from objdet.detector import Detector
from objdet.evaluation.evaluate import evaluate
from objdet.runtime.target import Target
from objdet.training.batches import Batches
from objdet.training.display import Display
from objdet.training.folder import RunFolder
from objdet.training.learner import Learner
from objdet.training.pictures import save_curves
from objdet.training.schedule import (
    TIMED_STEPS,
    Clock,
    Progress,
    Validation,
    affordable_size,
    at_size,
)
from objdet.training.splits import seeded_subset

# The state is saved as often as takes this share of the time, but no oftener than this.
_SAVING_SHARE, _SECONDS_BETWEEN_SAVES = 0.015, 5.0


@dataclass
class Loop:
    """`steps` is None if only the clock ends the run, and `sizes` if the image size is settled.

    A model that `knows_classes` already may be better than any that a little data makes of it.
    """

    learner: Learner
    batches: Batches
    validation: Dataset
    folder: RunFolder
    progress: Progress
    clock: Clock
    steps: int | None
    sizes: tuple[int, int] | None
    knows_classes: bool

    def run(self, display: Display) -> None:
        progress, durations = self.progress, []
        display.begin(self.learner.start, self.batches, progress)
        next_save = self.clock.seconds + _SECONDS_BETWEEN_SAVES
        with display.bar, _deferred_interrupt() as interrupted:
            while progress.done < 1:
                durations.append(self._step())
                if progress.step == TIMED_STEPS and self.steps is None:
                    self._plan(statistics.median(durations))
                display.update(progress, self.clock)
                is_planned = self.steps or progress.step >= TIMED_STEPS or progress.done == 1
                if validates := is_planned and progress.is_validation_due:
                    if self.knows_classes and not progress.history:
                        display.report(self._validate(self.learner.start, step=0))
                    display.report(self._validate(self.learner.parts(), progress.step))
                    save_curves(progress, self.folder.curves)
                is_late = self.clock.seconds > next_save
                if progress.done < 1 and (validates or is_late or interrupted.is_set()):
                    next_save = self._save_state()
                    if interrupted.is_set():
                        raise KeyboardInterrupt
        self.folder.finish(progress)
        display.conclude(progress)

    def _step(self) -> float:
        """Take one, and return its seconds."""
        progress, settings, started = self.progress, self.folder.settings, time.monotonic()
        # Seeding each step lets a resumed run draw just what an unbroken one would.
        (seed,) = np.random.SeedSequence([settings.seed, progress.step]).generate_state(1)
        torch.manual_seed(seed)
        preprocess = at_size(self.learner.start.spec, progress.image_size).preprocess
        batch = self.batches.make(progress.step, preprocess, self.learner.device)
        progress.losses.append(self.learner.step(batch, settings.learning_rate * progress.rate))
        progress.step += 1

        seconds = time.monotonic() - started
        by_clock = self.clock.done_after(seconds, progress)
        progress.done = max(by_clock, progress.step / self.steps if self.steps else 0.0)
        return seconds

    def _save_state(self) -> float:
        """Return when to do so again."""
        started = self.progress.seconds = self.clock.seconds
        self.folder.save_state(self.progress, self.learner.state())
        return started + max(_SECONDS_BETWEEN_SAVES, (self.clock.seconds - started) / _SAVING_SHARE)

    def _plan(self, step_seconds: float) -> None:
        progress, left = self.progress, max(0.0, self.clock.left)
        if self.sizes:
            size = affordable_size(self.sizes, left / step_seconds, self.batches.steps_per_epoch)
            step_seconds *= (size / self.sizes[0]) ** 2
            progress.image_size = size
        # Predicting takes about a third as long as learning.
        progress.plan_validations(left, step_seconds / self.batches.batch_size / 3)

    def _validate(self, parts: ModelParts, step: int) -> Validation:
        progress, started = self.progress, time.monotonic()
        parts = replace(parts, spec=at_size(parts.spec, progress.image_size))
        target = Target(str(self.learner.device), "auto" if self.learner.bf16 else "fp32", "torch")
        images = seeded_subset(self.validation, progress.validation_images)
        report = evaluate(Detector(parts, target), images, progress=False)
        since = progress.history[-1].step if progress.history else 0
        point = Validation(
            step=step,
            epoch=step / self.batches.steps_per_epoch,
            seconds=self.clock.seconds,
            loss=statistics.fmean(progress.losses[since : max(step, 1)]),
            box_ap=report.box.ap,
            mask_ap=report.mask.ap if report.mask else None,
            min_score=report.best_min_score,
        )
        progress.history.append(point)
        if progress.best is point:
            save_model(_with_min_score(parts, point.min_score), self.folder.model)
        self.folder.write_record(progress)
        progress.validation_seconds = time.monotonic() - started
        return point


def _with_min_score(parts: ModelParts, min_score: float) -> ModelParts:
    thresholds = parts.spec.thresholds.replace(min_score=min_score)
    return replace(parts, spec=parts.spec.replace(thresholds=thresholds))


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets an event, so that no step is left half made. A second raises."""
    interrupted = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return

    def note(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
