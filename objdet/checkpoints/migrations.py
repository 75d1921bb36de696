"""From the names in saved models of format version 1 to today's, and back.

The way back is for fingerprints, which objdet 0.1.0 took over those names.
"""

from collections.abc import Iterable, Mapping
from typing import Any

# The old name, then the new.
_FIELDS = {
    "trunk": "backbone",
    "pyramid": "neck",
    "proposals": "rpn",
    "candidates": "top_k",
    "floor": "eval_min_score",
}
_MODULES = {"body.trunk.": "body.backbone.", "body.fpn.": "body.neck."}
_MODULES_OF_FAMILY = {
    "detr": {"heads.": "predictor."},
    "rcnn": {
        **{f"body.{name}.": f"rpn.head.{name}." for name in ("tower", "objectness", "deltas")},
        **{f"{name}.": f"roi_heads.{name}." for name in ("box_head", "mask_head", "mask_logits")},
    },
}


def spec_from_version_1(spec: Any) -> Any:
    return _renamed_fields(spec, _FIELDS)


def spec_as_version_1(spec: Any) -> Any:
    return _renamed_fields(spec, {new: old for old, new in _FIELDS.items()})


def key_from_version_1(key: str, family: str) -> str:
    return _with_new_prefix(key, _modules(family).items())


def key_as_version_1(key: str, family: str) -> str:
    return _with_new_prefix(key, ((new, old) for old, new in _modules(family).items()))


def _modules(family: str) -> dict[str, str]:
    return _MODULES | _MODULES_OF_FAMILY.get(family, {})


def _with_new_prefix(key: str, renames: Iterable[tuple[str, str]]) -> str:
    return next((new + key.removeprefix(old) for old, new in renames if key.startswith(old)), key)


def _renamed_fields(value: Any, names: Mapping[str, str]) -> Any:
    if not isinstance(value, dict):
        return value
    renamed = {
        names.get(name, name): _renamed_fields(field, names) for name, field in value.items()
    }
    if isinstance(source := renamed.get("extra_from"), str):
        renamed["extra_from"] = names.get(source, source)
    return renamed
