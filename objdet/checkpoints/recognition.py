"""Telling a checkpoint's origin, or naming what the file is instead."""

import re
from collections.abc import Mapping

from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origin import Origin
from objdet.checkpoints.origins import ORIGINS
from objdet.errors import CheckpointError

# Patterns for the start of a key. The first that any key matches decides.
_OTHER_FILES = {
    r"conv1_w$|res2_0_branch": "a Caffe2 (Detectron 1) file",
    r"(model\.)?\d+\.(cv\d|conv|m)\.": "the bare state dict of an Ultralytics YOLO model, without "
    "the layers that its best.pt records",
    r"transformer\.(en|de)coder\.": "a DETR in its original repository's layout",
    r"(fc|classifier(\.\d+)?|head(\.fc)?)\.weight$|stem\.|layer1\.": "an image classifier or a "
    "bare backbone, with no detection head",
}


def recognise(checkpoint: Checkpoint) -> Origin:
    """A network that objdet lacks is refused by its name."""
    for origin in ORIGINS.values():
        if origin.module_signature and any(
            re.match(origin.module_signature, root.kind) for root in checkpoint.modules.values()
        ):
            return origin
    listing = "\n".join(checkpoint.state_dict())
    for origin in ORIGINS.values():
        if origin.signature and _has(listing, origin.signature):
            if kind := _first_match(listing, origin.refusals):
                raise CheckpointError(f"it is {kind} from {origin.name}, which objdet does not run")
            return origin
    if kind := _first_match(listing, _OTHER_FILES):
        raise CheckpointError(f"it is {kind}, which objdet does not run")
    names = sorted((origin.name for origin in ORIGINS.values()), key=str.lower)
    raise CheckpointError(
        f"it is not a detector from {', '.join(names)}; "
        f"its first tensors are {listing[:300].splitlines()[:3]}"
    )


def _first_match(listing: str, kinds: Mapping[str, str]) -> str | None:
    return next((kind for pattern, kind in kinds.items() if _has(listing, pattern)), None)


def _has(listing: str, pattern: str) -> bool:
    return re.search(f"^(?:{pattern})", listing, re.MULTILINE) is not None
