"""What an origin's module is asked, and what it answers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from objdet.checkpoints.settings import Config
from objdet.errors import CheckpointError
from objdet.specs import ModelSpec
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
        return replace(cls(*[source] * 5), **others)


@dataclass(frozen=True)
class Recipe:
    """How to run a file.

    `classes_setting` names the config's class count, if the tensors must agree with `spec` on it.
    `names` are the class names found at `names_source`.
    """

    spec: ModelSpec
    sources: Sources
    classes_setting: str | None = None
    names: tuple[str, ...] = ()
    names_source: str = ""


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
        raise CheckpointError(f"transformers builds {entry.name}, so objdet has no spec for it")
    return entry.spec


def zoo_spec(name: str) -> ModelSpec:
    return entry_spec(find_model(name))
