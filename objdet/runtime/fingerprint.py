"""One hash that tells models apart."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch

from objdet.checkpoints.migrations import key_as_version_1, spec_as_version_1
from objdet.checkpoints.parts import ModelParts
from objdet.specs import Spec, Transformers

# The fields that say which class a spec is. They are always at their defaults.
_TAGS = ("kind", "family")
# What a transformers config says of its own history, and not of the network.
_PROVENANCE = ("transformers_version", "_name_or_path")
# objdet 0.1.0 ran on transformers 5.27 or later, whose minor releases get a few patches each.
_FIRST_MINOR, _PATCHES = 27, 5


def fingerprint(parts: ModelParts) -> str:
    """Fields at their defaults are left out, so that a new field does not change old hashes."""
    spec = _tagged(parts.spec, parts.spec.model_dump(mode="json", exclude_defaults=True))
    if isinstance(network := parts.spec.network, Transformers):
        spec["network"]["config"] = json.loads(network.config, object_hook=_chosen_settings)
    return _digest(spec, parts)


def first_release_fingerprints(parts: ModelParts) -> Iterator[str]:
    """What objdet 0.1.0 may have recorded for this model, the likeliest first.

    It hashed no tags, and all of a transformers config, with the version that was then installed.
    """
    spec = spec_as_version_1(parts.spec.model_dump(mode="json", exclude_defaults=True))
    family = parts.spec.network.family
    weights = {key_as_version_1(key, family): tensor for key, tensor in parts.weights.items()}
    parts = replace(parts, weights=weights)
    yield _digest(spec, parts)
    if not isinstance(network := parts.spec.network, Transformers):
        return
    major, minor = map(int, version("transformers").split(".")[:2])
    for earlier in range(_FIRST_MINOR if major == 5 else 0, minor + 1):
        for patch in range(_PATCHES):
            spec["network"]["config"] = re.sub(
                r'(?<="transformers_version": ")[^"]*', f"{major}.{earlier}.{patch}", network.config
            )
            yield _digest(spec, parts)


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


def _chosen_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A transformers config without its defaults, to which each release adds."""
    from transformers import CONFIG_MAPPING

    if (kind := config.get("model_type", "")) not in CONFIG_MAPPING:
        return config

    def is_default(name: str) -> bool:
        default = getattr(CONFIG_MAPPING[kind], name, None)
        return json.dumps(default, default=repr) == json.dumps(config[name])

    chosen = (name for name in config if name not in _PROVENANCE and not is_default(name))
    return {"model_type": kind} | {name: config[name] for name in chosen}
