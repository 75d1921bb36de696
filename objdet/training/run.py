"""`train`: checking a run's input, and starting, resuming or ending it."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from numbers import Real

import torch

from objdet.checkpoints.parts import ModelParts
from objdet.checkpoints.resizing import check_image_size
from objdet.checkpoints.resolve import ConfigSource, resolve
from objdet.datasets import Dataset
from objdet.datasets.reading import StrPath
from objdet.detector import Detector
from objdet.errors import ObjdetError
from objdet.files.paths import expand_home
from objdet.labels import LabelSource
from objdet.options import whole_number
from objdet.runtime.cpu import memory_errors_as_on_a_gpu
from objdet.runtime.fingerprint import fingerprint
from objdet.runtime.target import Backend, Precision, Target, native_precision
from objdet.scoring.files import check_not_input
from objdet.training.batches import Batches, MaskSource
from objdet.training.classes import for_dataset, has_masks, old_classes
from objdet.training.display import Display
from objdet.training.folder import RunFolder, Settings
from objdet.training.learner import Learner
from objdet.training.loop import Loop
from objdet.training.losses import check_trainable
from objdet.training.pictures import save_predictions
from objdet.training.schedule import Clock, Progress, at_size, size_range
from objdet.training.splits import Splits, read_splits

_DEFAULT_MINUTES = 10


def train(
    model: StrPath,
    dataset: StrPath,
    output: StrPath,
    *,
    epochs: int | None = None,
    minutes: float | None = None,
    image_size: int | None = None,
    validation: StrPath | None = None,
    batch_size: int = 4,
    learning_rate: float = 2e-4,
    augment: bool = True,
    mirror: bool = True,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    weights: StrPath | None = None,
    config: ConfigSource | None = None,
    labels: LabelSource | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    backend: Backend = "auto",
    calibration: StrPath | None = None,
) -> Detector:
    """Fine-tune `model` on `dataset`, and return the best one, kept as `output/model.safetensors`.

    The schedule is fitted to `epochs` or to `minutes`, whichever ends first; with neither, to ten
    minutes. `validation` is another dataset, in place of this one's `val` or a fifth of it. Without
    `augment` the images stay as they are, and without `mirror` left stays left.

    The same call resumes a run that was stopped, and returns the model of one that finished.
    `model`, and the keywords from `weights` on, are as in `load`.
    """
    started = time.monotonic()
    if epochs is None and minutes is None:
        minutes = _DEFAULT_MINUTES
    epochs = None if epochs is None else whole_number("epochs", epochs)
    minutes = None if minutes is None else _positive("minutes", minutes)
    batch_size, seed = whole_number("batch_size", batch_size), whole_number("seed", seed, 0)
    learning_rate = _positive("learning_rate", learning_rate)
    image_size = check_image_size(image_size)
    target = Target(str(device), precision, backend, calibration)
    chosen = target.settle()
    splits = read_splits(dataset, validation)
    parts = resolve(model, weights=weights, config=config, labels=labels, image_size=image_size)
    check_trainable(parts.spec)

    settings = Settings(
        fingerprint(parts), splits.fingerprint, epochs, minutes, image_size, batch_size,
        learning_rate, bool(augment), bool(mirror), seed,
    )  # fmt: skip
    folder, display = RunFolder(expand_home(output), settings), Display(progress)
    check_not_input(folder.model, [expand_home(source) for source in (model, weights) if source])
    with folder.locked(), _own_torch_state(torch.device(chosen.device)):
        if not overwrite:
            folder.check_is_ours()
        if folder.is_finished and not overwrite:
            display.say(f"The run in {folder.path} has finished; overwrite trains it again")
        else:
            _prepare(parts, splits, folder, target, started, overwrite).run(display)
        best = Detector(resolve(folder.model), target)
        if not folder.predictions.exists():
            save_predictions(best, splits.validation, folder.predictions)
        return best


def _prepare(
    parts: ModelParts,
    splits: Splits,
    folder: RunFolder,
    target: Target,
    started: float,
    overwrite: bool,
) -> Loop:
    """Nothing in the folder is discarded before every image has been read."""
    knows_classes = None not in old_classes(parts, splits.training)
    settings, parts = folder.settings, for_dataset(parts, splits.training)
    sizes = None if settings.image_size else size_range(parts.spec, splits.training)
    batches = Batches(
        splits.training.samples,
        at_size(parts.spec, sizes and sizes[1]).preprocess,
        settings.batch_size,
        settings.seed,
        masks=_mask_source(parts, splits.training),
        augment=settings.augment,
        mirror=settings.mirror,
    )
    batches.read_all(splits.validation.samples)
    learner = Learner(parts, torch.device(target.settle().device), _trains_in_bf16(target))
    steps = settings.epochs and settings.epochs * batches.steps_per_epoch

    if overwrite:
        folder.clear()
    if folder.state.exists():
        progress, state = folder.load_state()
        learner.restore(state)
    else:
        # With a number of epochs, nothing may depend on this machine's speed.
        size = settings.image_size or (sizes and sizes[1 if steps else 0])
        progress = Progress(size, len(splits.validation.samples))
        if steps:
            progress.space_validations(steps)
        folder.write_record(progress)
    clock = Clock(started, progress.seconds, settings.minutes)
    return Loop(
        learner, batches, splits.validation, folder, progress, clock, steps, sizes, knows_classes
    )


def _positive(name: str, value: object) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise ObjdetError(f"{name} must be a number above 0, not {value!r}")
    return float(value)


def _mask_source(parts: ModelParts, dataset: Dataset) -> MaskSource:
    if parts.spec.network.mask_layout is None:
        return None
    if has_masks(dataset):
        return "labels"
    # Left alone, its masks would turn to noise as the layers beneath them change.
    logging.getLogger("objdet").warning(
        "the dataset has no masks, so %s learns masks that fill their boxes", parts.name
    )
    return "boxes"


def _trains_in_bf16(target: Target) -> bool:
    """Where the hardware has it, unless fp32 is asked for. fp16 would need its loss scaled."""
    device = torch.device(target.settle().device)
    if target.precision == "fp32":
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return native_precision(device) == "bf16"


@contextmanager
def _own_torch_state(device: torch.device) -> Iterator[None]:
    """Gradients on and the CPU as the default, whatever the caller set; its random state stays."""
    with (
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu") if torch.get_default_device().type != "cpu" else nullcontext(),
    ):
        try:
            with memory_errors_as_on_a_gpu():
                yield
        except torch.OutOfMemoryError as error:
            raise ObjdetError(
                "training ran out of memory; lower batch_size or image_size"
            ) from error
