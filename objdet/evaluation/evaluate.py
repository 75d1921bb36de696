"""`evaluate`: a model, or its saved results, against a labelled dataset."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Unpack

from objdet.datasets import Dataset, read_dataset
from objdet.datasets.reading import StrPath
from objdet.errors import ObjdetError
from objdet.evaluation.classes import share_classes
from objdet.evaluation.outcomes import collect
from objdet.evaluation.report import Evaluation, summarise
from objdet.evaluation.saved import check_saved_options, read_saved
from objdet.evaluation.thresholds import OperatingPoint
from objdet.files.paths import expand_home
from objdet.options import BatchOptions, class_ids
from objdet.results import Result
from objdet.scoring.progress import progress_bar
from objdet.scoring.rows import ModelSource, ready_model

__all__ = ["Evaluation", "OperatingPoint", "evaluate", "measure"]


def evaluate(
    model: "ModelSource | StrPath",
    images: StrPath | Dataset,
    annotations: StrPath | None = None,
    *,
    split: str | None = None,
    progress: bool = True,
    **options: Unpack[BatchOptions],
) -> Evaluation:
    """Measure `model` on the dataset `images`, or on `annotations` of the images in that folder.

    `model` is a detector, a function that loads one once the files have passed their checks, or
    the path of a results file. `split` is by default the dataset's `val`, or else its `test`.
    The options are those of `Detector.predict_many`, but None stands for the model's published
    evaluation settings. Categories are matched with classes by name. A missing or broken image
    raises, since an AP without it would be another number.
    """
    if isinstance(model, str | os.PathLike):
        check_saved_options(path := expand_home(model), options)
        dataset = _dataset(images, annotations, split, open_images=False)
        saved = read_saved(path, dataset, options)
        return measure(
            dataset, saved.results, saved.labels, saved.chosen, has_masks=saved.has_masks
        )

    dataset = _dataset(images, annotations, split, open_images=True)
    detector, options = ready_model(model, options)
    detector = detector.for_evaluation()
    chosen = class_ids(detector.labels, options.get("classes"))
    paths = [sample.path for sample in dataset.samples]
    with progress_bar(len(paths), "images", show=progress) as advance:
        results = _advancing(detector.predict_many(paths, **options), advance)
        return measure(dataset, results, detector.labels, chosen, has_masks=detector.has_masks)


def measure(
    dataset: Dataset,
    results: Iterable[Result],
    labels: Sequence[str],
    chosen: Sequence[int] | None = None,
    *,
    has_masks: bool,
) -> Evaluation:
    """Measure one result for each sample, of a model with `labels`, on the `chosen` class ids."""
    classes = share_classes(dataset, labels, range(len(labels)) if chosen is None else chosen)
    is_measured = (classes.of_category >= 0).tolist()
    unmasked = sum(
        shape is None and is_measured[class_id]
        for sample in (dataset.samples if has_masks else ())
        for shape, class_id in zip(sample.segmentations, sample.class_ids.tolist(), strict=True)
    )
    outcomes = collect(dataset.samples, results, classes, with_masks=has_masks and not unmasked)
    return summarise(outcomes, dataset, unmasked)


def _dataset(
    images: StrPath | Dataset, annotations: StrPath | None, split: str | None, *, open_images: bool
) -> Dataset:
    if isinstance(images, Dataset):
        if annotations is not None or split is not None:
            raise ObjdetError("a dataset that is already read takes no annotations and no split")
        return images
    if annotations is None:
        return read_dataset(images, split=split, open_images=open_images)
    return read_dataset(annotations, split=split, images=images, open_images=open_images)


def _advancing(results: Iterable[Result], advance: Callable[[int], None]) -> Iterator[Result]:
    for result in results:
        yield result
        advance(1)
