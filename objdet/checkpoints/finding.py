"""From a model's name or path to its origin, its tensors and the recipe for running them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from objdet.checkpoints.arguments import PathName, as_path, zoo_entry
from objdet.checkpoints.containers.reading import Checkpoint, read_checkpoint
from objdet.checkpoints.convert import count_classes
from objdet.checkpoints.naming import name_classes, published_outputs
from objdet.checkpoints.origin import Origin
from objdet.checkpoints.origins import ORIGINS
from objdet.checkpoints.parts import ModelParts
from objdet.checkpoints.problems import loading
from objdet.checkpoints.recipe import Hints, Recipe, entry_spec, zoo_recipe
from objdet.checkpoints.recognition import recognise
from objdet.checkpoints.resizing import with_image_size
from objdet.checkpoints.saved import is_saved_model, read_saved_model
from objdet.errors import CheckpointError, ObjdetError
from objdet.labels import LabelList
from objdet.results import coco
from objdet.zoo import download
from objdet.zoo.manifest import ModelEntry, list_models


@dataclass(frozen=True)
class Found:
    """A model as its origin left it. Its `recipe` has its tensors and their number of classes.

    `subject` is what errors call it. With `is_download`, a fault in it is one in the cache.
    """

    name: str
    origin: Origin
    recipe: Recipe
    subject: str
    is_download: bool = False


def find(
    model: PathName, weights: PathName | None, hints: Hints, labels: LabelList | None
) -> Found | ModelParts:
    """A model that objdet saved needs no conversion, so it comes as its parts."""
    prefixed = _prefixed_origin(model)
    entry = None if prefixed else zoo_entry(model)
    path = None if weights is None else as_path(weights, "weights")
    if prefixed:
        return _from_library(prefixed, str(model), None, path, hints)
    if entry is None:
        if path is not None:
            raise ObjdetError(f"weights= goes with a zoo name, but {model} is already a file")
        return _from_file(as_path(model, "model"), hints, labels)
    if entry.spec is None:
        return _from_library(ORIGINS[entry.origin], entry.name, entry, path, hints)
    if hints.config is not None:
        raise ObjdetError(
            f"{entry.name} has its own settings; to use config=, pass the checkpoint's path as "
            "the model"
        )
    if path is None:
        return _from_zoo(entry, hints, labels)
    return _from_weights(entry, path, hints, labels)


def spoilt_download(error: CheckpointError) -> CheckpointError:
    return CheckpointError(f"{error}; delete that file to download it again")


def _prefixed_origin(model: PathName) -> Origin | None:
    for origin in ORIGINS.values():
        if origin.library and isinstance(model, str) and model.startswith(origin.library.prefix):
            return origin
    return None


def _from_library(
    origin: Origin, model: str, entry: ModelEntry | None, weights: Path | None, hints: Hints
) -> Found:
    assert origin.library is not None
    if hints.config is not None or (weights is not None and entry is None):
        raise ObjdetError(
            f"{model} has its own weights and settings; for yours, load "
            f"{origin.library.prefix}FOLDER"
        )
    name, path, recipe = origin.library.read(model, entry, weights)
    return Found(name, origin, recipe, f"{name} from {path}")


def _from_zoo(entry: ModelEntry, hints: Hints, labels: LabelList | None) -> Found:
    origin, recipe = ORIGINS[entry.origin], _as_published(zoo_recipe(entry), entry)
    # Arguments that do not fit the model are refused before a download.
    if hints.image_size:
        with_image_size(recipe.spec, hints.image_size)
    name_classes(recipe, origin.numbering(recipe.spec), labels)
    path = download.fetch(entry)
    try:
        recipe = _with_tensors(recipe, _read(path))
    except CheckpointError as error:
        raise spoilt_download(error) from error
    return Found(entry.name, origin, recipe, str(path), is_download=True)


def _from_weights(entry: ModelEntry, path: Path, hints: Hints, labels: LabelList | None) -> Found:
    if os.path.isfile(inside := path / entry.source.filename):  # noqa: PTH113
        path = inside  # A snapshot or a clone of the model's repository.
    checkpoint, subject = _read(path), f"{path} as {entry.name}"
    with loading(subject):
        if is_saved_model(checkpoint):
            raise CheckpointError("objdet saved it whole; pass it as the model, without weights=")
        origin, expected = recognise(checkpoint), ORIGINS[entry.origin]
        if origin is not expected:
            raise CheckpointError(
                f"it is from {origin.name}, and that model is from {expected.name}"
            )
        recipe = zoo_recipe(entry)
        if _published_entry(checkpoint, [entry], labels):
            recipe = _as_published(recipe, entry)
        else:
            recipe = origin.read_as_zoo_model(checkpoint, hints, recipe)
            recipe = _as_fine_tune(recipe, checkpoint, origin)
        return Found(entry.name, origin, _with_tensors(recipe, checkpoint), subject)


def _from_file(path: Path, hints: Hints, labels: LabelList | None) -> Found | ModelParts:
    checkpoint = _read(path)
    with loading(path):
        if is_saved_model(checkpoint):
            if hints.config is not None:
                raise CheckpointError("objdet saved it with its settings, so it takes no config=")
            return read_saved_model(checkpoint)
        origin = recognise(checkpoint)
        entries = [e for e in list_models() if ORIGINS[e.origin] is origin and e.spec]
        entry = _published_entry(checkpoint, entries, labels)
        if entry is None:
            recipe = _as_fine_tune(origin.read(checkpoint, hints), checkpoint, origin)
        elif hints.config is None:
            recipe = _as_published(zoo_recipe(entry), entry)
        else:
            recipe = _as_published(origin.read(checkpoint, hints), entry)
        name = entry.name if entry else path.stem
        return Found(name, origin, _with_tensors(recipe, checkpoint), str(path))


def _read(path: Path) -> Checkpoint:
    return read_checkpoint(
        path, [call for origin in ORIGINS.values() for call in origin.data_calls]
    )


def _with_tensors(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    return replace(recipe, tensors=recipe.tensors or checkpoint.state_dict())


def _as_published(recipe: Recipe, entry: ModelEntry) -> Recipe:
    spec = recipe.spec.replace(classes=entry_spec(entry).classes)
    return replace(
        recipe, spec=spec, names=(), names_source="", coco_outputs=published_outputs(entry)
    )


def _as_fine_tune(recipe: Recipe, checkpoint: Checkpoint, origin: Origin) -> Recipe:
    """With the number of classes that the tensors have."""
    count = count_classes(recipe.tensors or checkpoint.state_dict(), recipe.spec, origin)
    if recipe.classes_setting and count != recipe.spec.classes:
        raise CheckpointError(
            f"it has {count} classes, but {recipe.classes_setting} is {recipe.spec.classes} in "
            f"{recipe.sources.architecture}; pass the config that it was trained with as config="
        )
    return replace(recipe, spec=recipe.spec.replace(classes=count))


def _published_entry(
    checkpoint: Checkpoint, entries: list[ModelEntry], labels: LabelList | None
) -> ModelEntry | None:
    """The entry that publishes this very file: by checksum, or by name where none is known."""
    digest: Callable[[str], str] = cache(partial(download.file_digest, checkpoint.path))
    # Most fine-tunes are told apart by their classes, without the cost of a hash. Counting them
    # builds a network, so it is done once for each family, whose sizes share a classifier's layout.
    fits: dict[str, bool] = {}
    for entry in entries:
        family, checksum = entry_spec(entry).network.name, entry.checksum
        if family not in fits:
            fits[family] = _has_as_many_classes(checkpoint, entry)
        if not fits[family]:
            continue
        if checksum and digest(checksum.algorithm).startswith(checksum.digest):
            return entry
        # A name is weak evidence, and a list of other classes outweighs it.
        fits_labels = labels is None or len(labels.names) == len(coco.LABELS)
        if not checksum and fits_labels and checkpoint.path.name == entry.source.filename:
            return entry
    return None


def _has_as_many_classes(checkpoint: Checkpoint, entry: ModelEntry) -> bool:
    spec = entry_spec(entry)
    try:
        return count_classes(checkpoint.tensors, spec, ORIGINS[entry.origin]) == spec.classes
    except CheckpointError:
        return False
