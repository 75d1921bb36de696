"""Fitting a run to its epochs or its minutes: the image size, the rate, and when to validate."""

import math
import time
from dataclasses import dataclass, field

import numpy as np

from objdet import specs
from objdet.checkpoints.resizing import with_image_size
from objdet.datasets import Dataset
from objdet.ops.resize import resized_size

# A run in minutes starts at this size, and times a few steps to see what it can afford.
_SMALLEST_SIZE, TIMED_STEPS = 320, 8
_LEAST_OBJECT_PIXELS = 16
# A larger image is worth its time only once a run has this many steps, and this many epochs.
_ENOUGH_STEPS, _ENOUGH_EPOCHS = 1200, 12
_WARM_UP_STEPS, _DECAY_SHARE = 20, 0.6
_MOST_VALIDATIONS, _STEPS_BETWEEN_VALIDATIONS = 10, 20
_VALIDATION_SHARE, _FEWEST_VALIDATION_IMAGES = 0.05, 100


@dataclass
class Validation:
    """One point of the curves. `loss` is the mean since the one before."""

    step: int
    epoch: float
    seconds: float
    loss: float
    box_ap: float
    mask_ap: float | None
    min_score: float

    @property
    def ap(self) -> float:
        """What the best model is chosen by."""
        return self.box_ap if self.mask_ap is None else (self.box_ap + self.mask_ap) / 2


@dataclass
class Progress:
    """Where a run stands. `done` goes from 0 to 1, and an `image_size` of None is the model's."""

    image_size: int | None
    validation_images: int
    validations: int = _MOST_VALIDATIONS
    validation_seconds: float = 0.0
    step: int = 0
    done: float = 0.0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    history: list[Validation] = field(default_factory=list)

    @property
    def best(self) -> Validation | None:
        """Of equals, the latest."""
        return max(reversed(self.history), key=lambda point: point.ap, default=None)

    @property
    def rate(self) -> float:
        """The share of the learning rate: it climbs, holds, and falls to nothing at the end."""
        return min(1.0, (self.step + 1) / _WARM_UP_STEPS, (1 - self.done) / _DECAY_SHARE)

    @property
    def is_validation_due(self) -> bool:
        made = sum(point.step > 0 for point in self.history)
        return self.done >= min(1, (made + 1) / self.validations)

    def space_validations(self, steps: int) -> None:
        self.validations = max(1, min(_MOST_VALIDATIONS, steps // _STEPS_BETWEEN_VALIDATIONS))

    def plan_validations(self, seconds: float, seconds_per_image: float) -> None:
        """As many, of as many images, as take a small share of `seconds`."""
        affordable = int(_VALIDATION_SHARE * seconds / seconds_per_image)
        wanted = max(_FEWEST_VALIDATION_IMAGES, affordable // 2)
        self.validation_images = min(self.validation_images, wanted)
        self.validations = max(2, min(_MOST_VALIDATIONS, affordable // self.validation_images))
        self.validation_seconds = self.validation_images * seconds_per_image


class Clock:
    """A run's seconds, over all its sittings. Time spent interrupted does not count."""

    def __init__(self, started: float, earlier: float, minutes: float | None) -> None:
        self.started = started - earlier
        self.budget = math.inf if minutes is None else 60 * minutes
        # A slow download or a huge dataset must not leave training with nothing.
        self.deadline = max(self.budget, self.seconds + (self.budget - earlier) / 2)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.deadline - self.seconds

    def done_after(self, step_seconds: float, progress: Progress) -> float:
        """A step covers its share of the time left, so the run ends on time at any speed."""
        # The last validation, and as long again for loading the best model and drawing with it.
        left = self.left - min(2 * progress.validation_seconds, self.budget / 4)
        if left <= step_seconds:
            return 1.0
        return progress.done + (1 - progress.done) * step_seconds / (left + step_seconds)


def size_range(spec: specs.ModelSpec, dataset: Dataset) -> tuple[int, int] | None:
    """The least and the greatest `image_size` worth training at, or None if it cannot vary.

    The greatest is the model's own, unless that would enlarge most photos. The least rises
    towards it if most objects would be too small to find.
    """
    if isinstance(spec.network, specs.SSD | specs.Transformers):
        return None
    own = min(resized_size(spec.preprocess, 4096, 4096))
    sides = [min(sample.width, sample.height) for sample in dataset.samples]
    shares = [np.sqrt(one.areas) / side for one, side in zip(dataset.samples, sides, strict=True)]
    needed = _LEAST_OBJECT_PIXELS / max(float(np.median(np.concatenate(shares))), 1e-6)
    greatest = min(own, max(_SMALLEST_SIZE, int(np.median(sides))))
    return min(greatest, max(_SMALLEST_SIZE, 32 * math.ceil(needed / 32))), greatest


def affordable_size(sizes: tuple[int, int], steps: float, steps_per_epoch: int) -> int:
    """`steps` is how many the time allows at the least size. A step's time follows its pixels."""
    least, greatest = sizes
    spare = steps / max(_ENOUGH_STEPS, _ENOUGH_EPOCHS * steps_per_epoch)
    return max(least, min(greatest, int(least * math.sqrt(spare)) // 32 * 32))


def at_size(spec: specs.ModelSpec, image_size: int | None) -> specs.ModelSpec:
    return spec if image_size is None else with_image_size(spec, image_size)
