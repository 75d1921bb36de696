"""From a zoo name or a file's path to a model's parts."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from objdet.checkpoints.containers.reading import Checkpoint, read_checkpoint
from objdet.checkpoints.convert import convert, count_classes
from objdet.checkpoints.naming import Classes, own_classes, published_classes, renamed
from objdet.checkpoints.origins.dispatch import own_recipe, zoo_recipe
from objdet.checkpoints.origins.recipe import Hints, Recipe, Sources, entry_spec
from objdet.checkpoints.parts import ModelParts
from objdet.checkpoints.recognition import ORIGIN_NAMES, recognise
from objdet.checkpoints.resizing import check_image_size, with_image_size
from objdet.checkpoints.saved import is_saved_model, read_saved_model
from objdet.checkpoints.settings import Config, first_problem, plain_settings
from objdet.checkpoints.summary import summarise
from objdet.checkpoints.transformers import is_transformers_model, resolve_transformers
from objdet.errors import CheckpointError, ObjdetError
from objdet.files.paths import expand_home
from objdet.labels import LabelList, LabelSource, read_label_list
from objdet.results import coco
from objdet.specs import Origin
from objdet.zoo import download
from objdet.zoo.manifest import ModelEntry, find_model, list_models

PathName = str | PathLike[str]
ConfigSource = PathName | Mapping[str, Any]


@dataclass(frozen=True)
class _Resolved:
    parts: ModelParts
    origin: tuple[str, str]
    sources: Sources
    names_source: str


def resolve(
    model: PathName,
    *,
    weights: PathName | None = None,
    config: ConfigSource | None = None,
    labels: LabelSource | None = None,
    image_size: int | None = None,
) -> ModelParts:
    """Load a checkpoint, `hf:ID_OR_FOLDER`, or a zoo model, optionally with other `weights`."""
    return _resolve(model, weights, config, labels, image_size).parts


def describe(
    path: PathName,
    *,
    weights: PathName | None = None,
    config: ConfigSource | None = None,
    labels: LabelSource | None = None,
    image_size: int | None = None,
) -> list[tuple[str, str, str]]:
    """How `resolve` understands a model, as rows of what, its value and where that came from."""
    found = _resolve(path, weights, config, labels, image_size)
    return [("origin", *found.origin), *summarise(found.parts, found.sources, found.names_source)]


def _resolve(
    model: PathName,
    weights: PathName | None,
    config: ConfigSource | None,
    labels: LabelSource | None,
    image_size: int | None,
) -> _Resolved:
    with torch.device("cpu"):  # Whatever default device the application has set.
        find = _from_transformers if is_transformers_model(model) else _from_other_origins
        return find(model, weights, config, labels, image_size)


def _from_transformers(
    model: PathName,
    weights: PathName | None,
    config: ConfigSource | None,
    labels: LabelSource | None,
    image_size: int | None,
) -> _Resolved:
    if config is not None:
        raise ObjdetError(f"{model} has its own weights and settings; for yours, load hf:FOLDER")
    parts = resolve_transformers(model, weights=weights, labels=labels, image_size=image_size)
    source = "its transformers configs"
    sources = Sources.all(source, size="image_size=" if image_size else source)
    names_source = source if labels is None else "labels="
    return _Resolved(parts, ("transformers", "the model's name"), sources, names_source)


def _from_other_origins(
    model: PathName,
    weights: PathName | None,
    config: ConfigSource | None,
    labels: LabelSource | None,
    image_size: int | None,
) -> _Resolved:
    side = check_image_size(image_size)
    hints = Hints(None if config is None else _config(config), side)
    names = None if labels is None else read_label_list(labels)
    entry = _zoo_entry(model)
    if entry is None:
        if weights is not None:
            raise ObjdetError(f"weights= goes with a zoo name, but {model} is already a file")
        found = _from_file(_path(model, "model"), hints, names)
    elif config is not None:
        raise ObjdetError(
            f"{entry.name} has its own settings; to use config=, pass the checkpoint's path as "
            "the model"
        )
    elif weights is None:
        found = _from_zoo(entry, hints, names)
    else:
        found = _from_weights(entry, _path(weights, "weights"), hints, names)
    if hints.image_size is None:
        return found
    parts = replace(found.parts, spec=with_image_size(found.parts.spec, hints.image_size))
    return replace(found, parts=parts, sources=replace(found.sources, size="image_size="))


def _config(value: ConfigSource) -> Config:
    """A path, or settings: a dict, its JSON text, or "defaults" for none."""
    if isinstance(value, Mapping):
        try:
            return dict(plain_settings(value))
        except RecursionError as error:
            raise ObjdetError("config refers to itself") from error
    if not isinstance(value, str | PathLike):
        raise ObjdetError(
            f'config must be a path, a dict or "defaults", not {type(value).__name__}'
        )
    if str(value) == "defaults":
        return {}
    if isinstance(value, str) and re.match(r"\s*\{.*\}\s*$", value, re.DOTALL):
        try:
            return dict(json.loads(value))
        except (ValueError, RecursionError) as error:
            raise ObjdetError(f"config is not valid JSON: {error}") from error
    return _path(value, "config")


def _path(value: object, argument: str) -> Path:
    if not isinstance(value, str | PathLike) or "\0" in str(value):
        raise ObjdetError(f"{argument} must be a path, not {type(value).__name__}")
    if "://" in str(value):
        raise ObjdetError(f"{value} is a URL, which objdet never fetches; pass a file's path")
    return expand_home(value)


def _zoo_entry(model: PathName) -> ModelEntry | None:
    """The entry for a zoo name, which wins over a file of that name, or None for a path."""
    if not isinstance(model, str):
        return None
    path = Path(model)
    if path.suffix or path.name != model:
        return None
    is_file = os.path.exists(path) and all(entry.name != model for entry in list_models())  # noqa: PTH110
    return None if is_file else find_model(model)


def _from_zoo(entry: ModelEntry, hints: Hints, labels: LabelList | None) -> _Resolved:
    # Arguments that do not fit the model are refused before a download.
    spec = entry_spec(entry)
    if hints.image_size:
        with_image_size(spec, hints.image_size)
    classes = published_classes(entry, labels)
    path = download.fetch(entry)
    try:
        checkpoint = read_checkpoint(path)
        with _loading(path):
            return _published(entry, checkpoint, classes)
    except CheckpointError as error:
        raise CheckpointError(f"{error}; delete that file to download it again") from error


def _from_weights(
    entry: ModelEntry, path: Path, hints: Hints, labels: LabelList | None
) -> _Resolved:
    if os.path.isfile(inside := path / entry.source.filename):  # noqa: PTH113
        path = inside  # A snapshot or a clone of the model's repository.
    checkpoint = read_checkpoint(path)
    with _loading(path, f" as {entry.name}"):
        if is_saved_model(checkpoint):
            raise CheckpointError("objdet saved it whole; pass it as the model, without weights=")
        origin = recognise(checkpoint.tensors)
        if origin != entry.origin:
            raise CheckpointError(
                f"it is from {ORIGIN_NAMES[origin]}, and that model is from "
                f"{ORIGIN_NAMES[entry.origin]}"
            )
        if _find_published(checkpoint, [entry], labels):
            return _published(entry, checkpoint, published_classes(entry, labels))
        recipe = zoo_recipe(entry, checkpoint, hints)
        return _fine_tune(entry.name, checkpoint, origin, recipe, labels)


def _from_file(path: Path, hints: Hints, labels: LabelList | None) -> _Resolved:
    checkpoint = read_checkpoint(path)
    with _loading(path):
        if is_saved_model(checkpoint):
            return _saved(checkpoint, hints, labels)
        origin = recognise(checkpoint.tensors)
        entries = [entry for entry in list_models() if entry.origin == origin and entry.spec]
        entry = _find_published(checkpoint, entries, labels)
        if entry and hints.config is None:
            return _published(entry, checkpoint, published_classes(entry, labels))
        recipe = own_recipe(origin, checkpoint, hints)
        if entry:
            recipe = replace(recipe, spec=recipe.spec.replace(classes=entry_spec(entry).classes))
            classes = published_classes(entry, labels)
            return _convert(entry.name, checkpoint, origin, recipe, classes)
        return _fine_tune(path.stem, checkpoint, origin, recipe, labels)


def _find_published(
    checkpoint: Checkpoint, entries: list[ModelEntry], labels: LabelList | None
) -> ModelEntry | None:
    """The entry that publishes this very file: by checksum, or by name where none is known."""
    digest: Callable[[str], str] = cache(partial(download.file_digest, checkpoint.path))
    for entry in entries:
        spec, checksum = entry_spec(entry), entry.checksum
        try:
            # Most fine-tunes are told apart here, without the cost of a hash.
            if count_classes(checkpoint.tensors, spec, entry.origin) != spec.classes:
                continue
        except CheckpointError:
            continue
        if checksum and digest(checksum.algorithm).startswith(checksum.digest):
            return entry
        # A name is weak evidence, and a list of other classes outweighs it.
        fits_labels = labels is None or len(labels.names) == len(coco.LABELS)
        if not checksum and fits_labels and checkpoint.path.name == entry.source.filename:
            return entry
    return None


def _saved(checkpoint: Checkpoint, hints: Hints, labels: LabelList | None) -> _Resolved:
    if hints.config is not None:
        raise CheckpointError("objdet saved it with its settings, so it takes no config=")
    parts, source = read_saved_model(checkpoint), "the file's metadata"
    return _Resolved(
        replace(parts, labels=renamed(parts.labels, labels)),
        (f"objdet (saved from {parts.name})", source),
        Sources.all(source),
        "labels=" if labels else source,
    )


def _published(entry: ModelEntry, checkpoint: Checkpoint, classes: Classes) -> _Resolved:
    recipe = Recipe(entry_spec(entry), Sources.all(f"the zoo's {entry.name}"))
    return _convert(entry.name, checkpoint, entry.origin, recipe, classes)


def _fine_tune(
    name: str, checkpoint: Checkpoint, origin: Origin, recipe: Recipe, labels: LabelList | None
) -> _Resolved:
    count = count_classes(checkpoint.tensors, recipe.spec, origin)
    if recipe.classes_setting and count != recipe.spec.classes:
        raise CheckpointError(
            f"it has {count} classes, but {recipe.classes_setting} is {recipe.spec.classes} in "
            f"{recipe.sources.architecture}; pass the config that it was trained with as config="
        )
    spec = recipe.spec.replace(classes=count)
    classes = own_classes(spec, origin, labels, recipe.names, recipe.names_source)
    return _convert(name, checkpoint, origin, replace(recipe, spec=spec), classes)


def _convert(
    name: str, checkpoint: Checkpoint, origin: Origin, recipe: Recipe, classes: Classes
) -> _Resolved:
    spec, weights = convert(checkpoint.tensors, recipe.spec, origin, list(classes.names))
    return _Resolved(
        ModelParts(name, spec, weights, tuple(classes.names.values())),
        (ORIGIN_NAMES[origin], "the tensors' names"),
        recipe.sources,
        classes.source,
    )


@contextmanager
def _loading(path: Path, role: str = "") -> Iterator[None]:
    try:
        yield
    except ObjdetError as error:
        raise CheckpointError(f"cannot load {path}{role}: {error}") from error
    except ValidationError as error:
        raise CheckpointError(f"cannot load {path}{role}: {first_problem(error)}") from error
