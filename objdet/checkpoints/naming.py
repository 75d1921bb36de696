"""Deciding which of a classifier's outputs are reported, and under what names."""

from collections.abc import Sequence
from dataclasses import dataclass

from objdet.checkpoints.origin import Numbering
from objdet.checkpoints.recipe import Recipe
from objdet.errors import CheckpointError
from objdet.labels import LabelList
from objdet.results import coco
from objdet.zoo.manifest import ModelEntry

_BACKGROUND_NAMES = ("background", "bg")
_UNUSED_NAME = "N/A"  # In the lists of 91 names that go with torchvision and DETR.
_COCO_SIZES = (80, 90, 91)  # Its classes in order, or by category id from 1 or from 0.
# Half of COCO's classes. A longer list is more likely a whole one that lacks some names.
_LONGEST_PARTIAL_LIST = 40


@dataclass(frozen=True)
class Classes:
    """The `names` of the classes to report, by their index among a file's, and their `source`."""

    names: dict[int, str]
    source: str


def published_outputs(entry: ModelEntry) -> Sequence[int]:
    """Where COCO's 80 classes are among the outputs of a zoo model's published file."""
    outputs: dict[str, Sequence[int]] = {
        "coco": range(len(coco.LABELS)),
        "coco_from_0": coco.CATEGORY_IDS,
        "coco_from_1": [number - 1 for number in coco.CATEGORY_IDS],
    }
    return outputs[entry.labels]


def name_classes(recipe: Recipe, numbering: Numbering, labels: LabelList | None) -> Classes:
    """The classes to report. One that the file or `labels` calls "N/A" is left out."""
    known = _known_classes(recipe)
    if labels is None:
        return _without_unused(known)
    size, used = recipe.spec.classes, _used(known.names)
    if len(labels.names) != size and (recipe.coco_outputs or len(labels.names) == len(used)):
        # A list without the file's unused outputs renames the others.
        names = dict(zip(used, renamed(tuple(used.values()), labels), strict=True))
    else:
        has_own_names = len(recipe.names) == size and recipe.names != coco.LABELS
        head = _Head(size=size, **vars(numbering))
        names = (
            dict(enumerate(labels.names))
            if recipe.coco_outputs
            else _assign(labels, head, has_own_names)
        )
    return _without_unused(Classes(names, "labels="))


def renamed(names: tuple[str, ...], labels: LabelList | None) -> tuple[str, ...]:
    """New names for a model whose classes are settled."""
    if labels and len(labels.names) != len(names):
        raise CheckpointError(
            f"labels has {len(labels.names)} names, but the model has {len(names)} classes; "
            "to report only some of them, pass classes= to predict"
        )
    return labels.names if labels else names


def _known_classes(recipe: Recipe) -> Classes:
    """The names that the outputs have without `labels`."""
    stored, source, size = recipe.names, recipe.names_source, recipe.spec.classes
    if recipe.coco_outputs:
        names = dict(zip(recipe.coco_outputs, coco.LABELS, strict=True))
        return Classes(names, source or "COCO's, since this is the published file")
    # A dataset class left at its default stores COCO's names, whatever it was trained on.
    if not stored or (stored == coco.LABELS and size != len(stored)):
        stored, source = (), "the file has no names for them; pass labels="
    return Classes({i: stored[i] if i < len(stored) else f"class_{i}" for i in range(size)}, source)


def _used(names: dict[int, str]) -> dict[int, str]:
    return {output: name for output, name in names.items() if name != _UNUSED_NAME}


def _without_unused(classes: Classes) -> Classes:
    if not (names := _used(classes.names)):
        raise CheckpointError(
            f"{classes.source.removesuffix('=')} has no name but {_UNUSED_NAME!r}"
        )
    return Classes(names, classes.source)


@dataclass(frozen=True, kw_only=True)
class _Head(Numbering):
    """A classifier with `size` outputs, besides a softmax's background."""

    size: int


def _assign(labels: LabelList, head: _Head, has_own_names: bool) -> dict[int, str]:
    # A head left at COCO's size has only some of its outputs trained.
    is_oversized = head.size in _COCO_SIZES and not has_own_names
    _refuse_unclear_ids(labels, head, is_oversized)
    if by_id := _by_id(labels, head, is_oversized):
        return by_id
    names = _without_background(labels.names, head)
    may_start_at_1 = head.optional_background and names[0] != _UNUSED_NAME
    if len(names) == head.size:
        return dict(enumerate(names))
    if may_start_at_1 and len(names) == head.size - 1:
        return dict(enumerate(names, start=1))
    if not is_oversized or len(names) > _LONGEST_PARTIAL_LIST:
        raise CheckpointError(
            f"labels has {len(names)} names, but the model has {head.size} classes besides the "
            f"background; give one name for each, or {_UNUSED_NAME!r} for a class to leave out"
        )
    if may_start_at_1:
        raise CheckpointError(
            f"labels has {len(names)} names for {head.size} outputs, and the file does not show "
            "whether its training labels began at 0 or at 1; if at 1, put 'background' first; if "
            f"at 0, pass names + [{_UNUSED_NAME!r}] * {head.size - len(names)}"
        )
    return dict(enumerate(names))


def _without_background(names: tuple[str, ...], head: _Head) -> tuple[str, ...]:
    # Output 0 of MMDetection, say, may be a class that someone named "background".
    if len(names) > 1 and _is_background(names[0]):
        if len(names) == head.size + 1 or head.leading_background:
            return names[1:]
        if head.optional_background:
            return (_UNUSED_NAME, *names[1:])
    elif _is_background(names[-1]) and len(names) == head.size + 1:
        return names[:-1]
    return names


def _by_id(labels: LabelList, head: _Head, is_oversized: bool) -> dict[int, str] | None:
    """The names by output, if the categories' ids were the training labels."""
    if labels.ids is None or head.first_id is None or len(labels.ids) == head.size:
        return None
    outputs = [number - head.first_id for number in labels.ids]
    if outputs[-1] >= head.size or (outputs[-1] < head.size - 1 and not is_oversized):
        return None
    names = labels.names
    if head.optional_background and outputs[0] == 0 and _is_background(names[0]):
        names = (_UNUSED_NAME, *names[1:])
    return {output: name for output, name in zip(outputs, names, strict=True) if output >= 0}


def _refuse_unclear_ids(labels: LabelList, head: _Head, is_oversized: bool) -> None:
    """Where labels usually start at 1, some people add 1 to ids that start at 0, and some don't."""
    if not labels.ids or labels.ids[0] != 0 or _is_background(labels.names[0]):
        return
    spare = head.size - len(labels.ids)
    if head.optional_background:
        is_unclear = spare == 1
    elif not head.leading_background or spare < 0:
        is_unclear = False
    elif spare == 0 or head.first_id is None:
        # The names would go in order, which leaves an output to a category with no objects.
        is_unclear = labels.first_is_used is False
    else:
        # The names would go by id, which makes a category with objects the background.
        is_unclear = is_oversized and labels.first_is_used is True
    if is_unclear:
        raise CheckpointError(
            f"the categories in labels start with {labels.names[0]!r} at id 0, and the model does "
            "not show whether training used their ids as labels or added 1; pass a list of names "
            f"in the order of its outputs, with {_UNUSED_NAME!r} for one that was not used"
        )


def _is_background(name: str) -> bool:
    return name.strip("_ ").lower() in _BACKGROUND_NAMES
