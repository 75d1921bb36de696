"""Which images train a model, and which choose the best one."""

import hashlib
import logging
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from objdet.datasets import Dataset, list_splits, read_dataset
from objdet.datasets.reading import StrPath
from objdet.datasets.records import Sample
from objdet.errors import ObjdetError
from objdet.evaluation.classes import name_keys


class Splits(NamedTuple):
    training: Dataset
    validation: Dataset

    @property
    def fingerprint(self) -> str:
        """Of the labels and the images' names, so that a dataset may move but not change."""
        digest = hashlib.sha256()
        for dataset in self:
            digest.update(ascii(dataset.labels).encode())
            for one in dataset.samples:
                image = one.path.name, one.width, one.height
                objects = one.boxes.tolist(), one.class_ids.tolist(), one.is_crowd.tolist()
                digest.update(ascii((image, objects, one.segmentations)).encode())
        return digest.hexdigest()


def read_splits(path: StrPath, validation: StrPath | None) -> Splits:
    """The dataset's `train` and `val`. A `test` split is left for the user's final figure."""
    names = list_splits(path)
    if len(names) > 1 and "train" not in names:
        raise ObjdetError(f"{path} has no train split; it has {', '.join(names)}")
    training = read_dataset(path, split="train" if "train" in names else None)
    if not any(map(_classes_in, training.samples)):
        raise ObjdetError(f"{path} has no labelled object to train on")
    if validation is not None:
        splits = Splits(training, read_dataset(validation))
    elif "train" in names and "val" in names:
        splits = Splits(training, read_dataset(path, split="val"))
    else:
        splits = _set_a_fifth_aside(training)
    _check_validation(*splits)
    return splits


def seeded_subset(dataset: Dataset, count: int) -> Dataset:
    """At most `count` images, which include some with objects."""
    if count >= len(dataset.samples):
        return dataset
    samples = _shuffled(dataset)
    first = next(sample for sample in samples if _classes_in(sample))
    return replace(dataset, samples=tuple(dict.fromkeys([first, *samples]))[:count])


def _set_a_fifth_aside(dataset: Dataset) -> Splits:
    """The same fifth for every seed, so that runs compare. It takes no class's last image."""
    samples = _shuffled(dataset)
    images_with = Counter(class_id for sample in samples for class_id in _classes_in(sample))
    empty = [sample for sample in samples if not _classes_in(sample)]
    aside = set(empty[: len(empty) // 5])
    for sample in samples:
        classes = _classes_in(sample)
        if classes and all(images_with[class_id] > 1 for class_id in classes):
            aside.add(sample)
            images_with.subtract(classes)
            if len(aside) >= round(len(samples) / 5):
                break
    return Splits(
        replace(dataset, samples=tuple(one for one in dataset.samples if one not in aside)),
        replace(dataset, samples=tuple(one for one in dataset.samples if one in aside)),
    )


def _check_validation(training: Dataset, validation: Dataset) -> None:
    key_of = name_keys(training.labels)
    to_find = {key_of(validation.labels[i]) for one in validation.samples for i in _classes_in(one)}
    if not to_find & set(map(key_of, training.labels)):
        raise ObjdetError(
            f"no image of {validation.path} is left to validate on that shows one of the training "
            "classes; label more images, or name others with validation"
        )
    paths = {sample.path for sample in training.samples}
    if shared := sum(sample.path in paths for sample in validation.samples):
        logging.getLogger("objdet").warning(
            "%d validation images are training images too, so the validation AP flatters", shared
        )


def _classes_in(sample: Sample) -> set[int]:
    return set(sample.class_ids[~sample.is_optional].tolist())


def _shuffled(dataset: Dataset) -> list[Sample]:
    order = np.random.RandomState(0).permutation(len(dataset.samples))
    return [dataset.samples[index] for index in order]
