"""Pairing a model's classes with a dataset's categories, by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from objdet.datasets import Dataset
from objdet.datasets.folder import some
from objdet.errors import ObjdetError


@dataclass(frozen=True)
class SharedClasses:
    """The classes that are measured: `names` as the dataset spells them, `labels` as the model.

    `of_category` and `of_label` lead from each side's class ids to these, with -1 for the others.
    """

    names: tuple[str, ...]
    labels: tuple[str, ...]
    of_category: NDArray[np.int64]
    of_label: NDArray[np.int64]
    unmatched_categories: tuple[str, ...]
    unmatched_labels: tuple[str, ...]


def share_classes(dataset: Dataset, labels: Sequence[str], chosen: Sequence[int]) -> SharedClasses:
    """`chosen` are the ids of those among the model's `labels` that are wanted."""
    key_of = name_keys(labels)
    names = {key_of(name): name for name in dataset.labels}
    wanted = {key_of(labels[class_id]): labels[class_id] for class_id in chosen}
    places = {key: place for place, key in enumerate(key for key in names if key in wanted)}

    to_find = np.concatenate([sample.class_ids[~sample.is_optional] for sample in dataset.samples])
    annotated = dict.fromkeys(key_of(dataset.labels[class_id]) for class_id in np.unique(to_find))
    if not annotated.keys() & places.keys():
        raise ObjdetError(
            f"no annotated category ({some(names[key] for key in annotated)}) has the name of one "
            f"of the model's classes ({some(wanted.values())}); rename the categories, or load the "
            "model with labels to name its classes"
        )
    of_label = np.full(len(labels), -1)
    of_label[list(chosen)] = [places.get(key_of(labels[class_id]), -1) for class_id in chosen]
    known = set(map(key_of, labels))
    return SharedClasses(
        names=tuple(names[key] for key in places),
        labels=tuple(wanted[key] for key in places),
        of_category=np.array([places.get(key_of(name), -1) for name in dataset.labels]),
        of_label=of_label,
        unmatched_categories=tuple(names[key] for key in annotated if key not in known),
        unmatched_labels=tuple(label for key, label in wanted.items() if key not in names),
    )


def name_keys(labels: Sequence[str]) -> Callable[[str], str]:
    """What names match by: their plain form, unless two classes share it, as "A" and "a" do."""
    spellings = Counter(map(_plain, set(labels)))
    return lambda name: name if spellings[_plain(name)] > 1 else _plain(name)


def _plain(name: str) -> str:
    """A name without what tools change: letter case, separators, and how accents are composed."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()
