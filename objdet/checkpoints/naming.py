"""Deciding which of a classifier's outputs are reported, and under what names."""

from dataclasses import dataclass

from objdet import coco
from objdet.errors import CheckpointError
from objdet.labels import LabelList
from objdet.manifest import ModelEntry
from objdet.specs import ModelSpec, Origin, RetinaNet

_BACKGROUND_NAMES = ("background", "bg")
_UNUSED_NAME = "N/A"  # In the lists of 91 names that go with torchvision and DETR.


@dataclass(frozen=True)
class Classes:
    """The `names` of the classes to report, by their index among a file's, and their `source`."""

    names: dict[int, str]
    source: str


def published_classes(entry: ModelEntry, labels: LabelList | None) -> Classes:
    """COCO's 80 among the outputs of a published file, renamed by `labels` if given."""
    outputs = {
        "coco": range(len(coco.LABELS)),
        "coco_from_0": coco.CATEGORY_IDS,
        "coco_from_1": [number - 1 for number in coco.CATEGORY_IDS],
    }[entry.labels]
    names = renamed(coco.LABELS, labels)
    source = "labels=" if labels else "COCO's, since this is the published file"
    return Classes(dict(zip(outputs, names, strict=True)), source)


def renamed(names: tuple[str, ...], labels: LabelList | None) -> tuple[str, ...]:
    """New names for a model whose classes are settled."""
    if labels and len(labels.names) != len(names):
        raise CheckpointError(
            f"labels has {len(labels.names)} names, but the model has {len(names)} classes; "
            "to report only some of them, pass classes= to predict"
        )
    return labels.names if labels else names


def own_classes(
    spec: ModelSpec, origin: Origin, labels: LabelList | None, stored: tuple[str, ...], source: str
) -> Classes:
    """The classes of a fine-tune, which has the names `stored` at `source`, if any."""
    # torchvision numbers classes from 1, even where a sigmoid needs no background output.
    first = int(origin == "torchvision" and isinstance(spec.network, RetinaNet))
    first = min(first, spec.classes - 1)
    outputs = range(first, spec.classes)
    if labels:
        names = _assign(labels, outputs, origin)
        if not (names := {i: name for i, name in names.items() if name != _UNUSED_NAME}):
            raise CheckpointError(f"labels has no name but {_UNUSED_NAME!r}")
        return Classes(names, "labels=")
    # A dataset class left at its default stores COCO's names, whatever it was trained on.
    if not stored or (stored == coco.LABELS and len(outputs) != len(stored)):
        stored, source = (), "the file has no names for them; pass labels="
    return Classes(
        {
            output: stored[index] if index < len(stored) else f"class_{index}"
            for index, output in enumerate(outputs)
        },
        source,
    )


def _assign(labels: LabelList, outputs: range, origin: Origin) -> dict[int, str]:
    names, count = labels.names, len(outputs)
    # Output 0 of MMDetection, say, may be a class that someone named "background".
    counts_background = origin in ("torchvision", "yolact")
    if _is_background(names[0]) and len(names) > 1:
        if len(names) == count + 1 or (counts_background and len(names) < count):
            names = names[1:]
    elif _is_background(names[-1]) and len(names) == count + 1:
        names = names[:-1]
    if len(names) == count:
        return dict(zip(outputs, names, strict=True))
    if outputs.start and len(names) == count + 1:
        return dict(enumerate(names))
    if labels.ids and origin in ("torchvision", "transformers"):
        # Their reference training scripts use an annotation's category id as the label.
        shift = outputs.start - 1 if origin == "torchvision" else 0
        by_id = {
            number + shift: name for number, name in zip(labels.ids, labels.names, strict=True)
        }
        if max(by_id) == outputs[-1]:
            return {output: name for output, name in by_id.items() if output in outputs}
    # A head left at COCO's size has only its first few outputs trained.
    if len(names) < count and (origin == "yolact" or count in (80, 90, 91)):
        return dict(zip(outputs, names, strict=False))
    raise CheckpointError(
        f"labels has {len(labels.names)} names, but the model has {count} classes besides the "
        f"background; give one name for each, or {_UNUSED_NAME!r} for a class to leave out"
    )


def _is_background(name: str) -> bool:
    return name.strip("_ ").lower() in _BACKGROUND_NAMES
