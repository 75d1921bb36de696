"""What an origin's reader is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from torch import Tensor

from objdet.checkpoints.configs.files import Config
from objdet.errors import CheckpointError
from objdet.specs import ModelSpec, Thresholds
from objdet.zoo.manifest import ModelEntry, find_model


@dataclass(frozen=True)
class Hints:
    """What the user said about a file."""

    config: Config | None = None
    image_size: int | None = None


@dataclass(frozen=True)
class Sources:
    """Where each group of a spec's settings came from, in words."""

    architecture: str
    anchors: str
    size: str
    preprocessing: str
    thresholds: str

    @classmethod
    def all(cls, source: str, **others: str) -> Self:
        """One source for every group but the `others`."""
        return cls(**{group.name: source for group in fields(cls)} | others)


@dataclass(frozen=True)
class Recipe:
    """How to run a file.

    `classes_setting` names the config's class count, if the tensors must agree with `spec` on it.
    `names` are the class names found at `names_source`. `coco_outputs` are the outputs that stand
    for COCO's 80 classes, in a file that is known to predict those.

    `tensors` take the place of the file's state dict, as those of a pickled module must.
    """

    spec: ModelSpec
    sources: Sources
    classes_setting: str | None = None
    names: tuple[str, ...] = ()
    names_source: str = ""
    coco_outputs: Sequence[int] = ()
    tensors: Mapping[str, Tensor] | None = None


def thresholds(min_score: float, iou_threshold: float, max_detections: int) -> Thresholds:
    """A config's score threshold serves evaluation, and prediction's default is never below it."""
    return Thresholds(
        min_score=max(Thresholds().min_score, min_score),
        eval_min_score=min_score,
        iou_threshold=iou_threshold,
        max_detections=max_detections,
    )


def config_source(config: Config) -> str:
    return str(config) if isinstance(config, Path) else "config="


def over_defaults(config: Config | None, owner: str) -> str:
    """The source of settings that a file does not record."""
    if config:
        return f"{config_source(config)}, else {owner}'s defaults"
    if config is not None:
        return f"{owner}'s defaults, as config= says"
    return f"{owner}'s defaults: the file does not say"


def entry_spec(entry: ModelEntry) -> ModelSpec:
    if entry.spec is None:
        raise CheckpointError(f"{entry.origin} builds {entry.name}, so objdet has no spec for it")
    return entry.spec


def zoo_recipe(entry: ModelEntry) -> Recipe:
    return Recipe(entry_spec(entry), Sources.all(f"the zoo's {entry.name}"))


def zoo_spec(name: str) -> ModelSpec:
    return entry_spec(find_model(name))
