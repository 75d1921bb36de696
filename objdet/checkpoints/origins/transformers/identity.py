"""What tells one of transformers' networks from another, whichever version wrote its config."""

import json
import re
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from objdet.specs import Transformers

# What a transformers config says of its own history, and not of the network.
_PROVENANCE = ("transformers_version", "_name_or_path")
# objdet 0.1.0 ran on transformers 5.27 or later, whose minor releases get a few patches each.
_FIRST_MINOR, _PATCHES = 27, 5


def stable_settings(network: Transformers) -> dict[str, Any]:
    return {"config": json.loads(network.config, object_hook=_chosen_settings)}


def first_release_settings(network: Transformers) -> Iterator[dict[str, Any]]:
    """objdet 0.1.0 hashed all of the config, with the version that was then installed."""
    major, minor = map(int, version("transformers").split(".")[:2])
    for earlier in range(_FIRST_MINOR if major == 5 else 0, minor + 1):
        for patch in range(_PATCHES):
            config = re.sub(
                r'(?<="transformers_version": ")[^"]*', f"{major}.{earlier}.{patch}", network.config
            )
            yield {"config": config}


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
