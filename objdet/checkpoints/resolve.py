"""From a zoo name or a file's path to a model's parts."""

from dataclasses import dataclass, replace

import torch

from objdet.checkpoints.arguments import ConfigSource as ConfigSource
from objdet.checkpoints.arguments import PathName, as_config
from objdet.checkpoints.convert import convert
from objdet.checkpoints.finding import Found, find, spoilt_download
from objdet.checkpoints.naming import name_classes, renamed
from objdet.checkpoints.parts import ModelParts
from objdet.checkpoints.problems import loading
from objdet.checkpoints.recipe import Hints, Sources
from objdet.checkpoints.resizing import check_image_size, with_image_size
from objdet.checkpoints.summary import summarise
from objdet.errors import CheckpointError
from objdet.labels import LabelList, LabelSource, read_label_list


@dataclass(frozen=True)
class _Resolved:
    """`origin` is its name, and what showed it."""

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
    side = check_image_size(image_size)
    hints = Hints(None if config is None else as_config(config), side)
    names = None if labels is None else read_label_list(labels)
    with torch.device("cpu"):  # Whatever default device the application has set.
        found = find(model, weights, hints, names)
        if isinstance(found, ModelParts):
            with loading(model):
                resolved = _saved(found, names)
        else:
            try:
                with loading(found.subject):
                    resolved = _converted(found, names)
            except CheckpointError as error:
                if found.is_download:
                    raise spoilt_download(error) from error
                raise
    if side is None:
        return resolved
    parts = replace(resolved.parts, spec=with_image_size(resolved.parts.spec, side))
    return replace(resolved, parts=parts, sources=replace(resolved.sources, size="image_size="))


def _saved(parts: ModelParts, labels: LabelList | None) -> _Resolved:
    source = "the file's metadata"
    return _Resolved(
        replace(parts, labels=renamed(parts.labels, labels)),
        (f"objdet (saved from {parts.name})", source),
        Sources.all(source),
        "labels=" if labels else source,
    )


def _converted(found: Found, labels: LabelList | None) -> _Resolved:
    origin, recipe = found.origin, found.recipe
    assert recipe.tensors is not None
    classes = name_classes(recipe, origin.numbering(recipe.spec), labels)
    outputs = list(classes.names)
    if origin.library and origin.library.family is type(recipe.spec.network):
        spec, weights = origin.library.select(recipe.spec, outputs), dict(recipe.tensors)
        evidence = "the model's name"
    else:
        spec, weights = convert(recipe.tensors, recipe.spec, origin, outputs)
        evidence = "the tensors' names" if origin.signature else "the pickled model's class"
    parts = ModelParts(found.name, spec, weights, tuple(classes.names.values()))
    return _Resolved(parts, (origin.name, evidence), recipe.sources, classes.source)
