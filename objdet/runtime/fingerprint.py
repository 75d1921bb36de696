"""One hash that tells models apart."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from objdet.checkpoints.migrations import key_as_version_1, spec_as_version_1
from objdet.checkpoints.origin import Library
from objdet.checkpoints.origins import ORIGINS
from objdet.checkpoints.parts import ModelParts
from objdet.specs import Family, Spec

# The fields that say which class a spec is. They are always at their defaults.
_TAGS = ("kind", "family")


def fingerprint(parts: ModelParts) -> str:
    """Fields at their defaults are left out, so that a new field does not change old hashes."""
    spec = _tagged(parts.spec, parts.spec.model_dump(mode="json", exclude_defaults=True))
    if library := _library(parts.spec.network):
        spec["network"] |= library.stable_settings(parts.spec.network)
    return _digest(spec, parts)


def first_release_fingerprints(parts: ModelParts) -> Iterator[str]:
    """What objdet 0.1.0, which hashed no tags, may have recorded. The likeliest comes first."""
    spec = spec_as_version_1(parts.spec.model_dump(mode="json", exclude_defaults=True))
    family = parts.spec.network.family
    weights = {key_as_version_1(key, family): tensor for key, tensor in parts.weights.items()}
    parts = replace(parts, weights=weights)
    yield _digest(spec, parts)
    if library := _library(parts.spec.network):
        for settings in library.first_release_settings(parts.spec.network):
            spec["network"] |= settings
            yield _digest(spec, parts)


def _library(network: Family) -> Library | None:
    """The other package that builds this network, if objdet does not."""
    libraries = (origin.library for origin in ORIGINS.values() if origin.library)
    return next((library for library in libraries if library.family is type(network)), None)


def _digest(spec: dict[str, Any], parts: ModelParts) -> str:
    digest = hashlib.sha256(json.dumps([spec, parts.labels], sort_keys=True).encode())
    for key, tensor in sorted(parts.weights.items()):
        digest.update(key.encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _tagged(value: object, dumped: Any) -> Any:
    """The dump of a value, with the tag of each spec in it."""
    if isinstance(value, Spec):
        tags = {name: field for name, field in value if name in _TAGS}
        return tags | {name: _tagged(getattr(value, name), dumped[name]) for name in dumped}
    if isinstance(value, tuple):
        return list(map(_tagged, value, dumped))
    return dumped
