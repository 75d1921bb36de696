"""transformers' own modules, of which no code from a checkpoint's folder is ever part."""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from objdet import specs
from objdet.errors import CheckpointError, import_extra
from objdet.models.transformers.memo import Memo

# Before the name that transformers gives a tensor.
KEY_PREFIX = "wrapped."


def check_extra() -> None:
    """Without importing transformers, if it is there."""
    if not find_spec("transformers"):
        model_class(masks=False)


def model_class(masks: bool) -> Any:
    transformers = import_extra("transformers", "transformers", "this model")
    if masks:
        return transformers.AutoModelForInstanceSegmentation
    return transformers.AutoModelForObjectDetection


def build_config(text: str) -> Any:
    """One of transformers' own configs, from its JSON. Custom classes are never looked up."""
    from transformers import CONFIG_MAPPING

    # Keys that choose an implementation could name a kernel on the Hub, which is remote code.
    settings = json.loads(
        text, object_hook=lambda table: {k: table[k] for k in table if "_implementation" not in k}
    )
    if (kind := settings.get("model_type")) not in CONFIG_MAPPING:
        raise CheckpointError(f"transformers has no {kind!r} model, and custom code is never run")
    return CONFIG_MAPPING[kind].from_dict(settings)


def _without_weights(spec: specs.Transformers) -> Any:
    builder = model_class(spec.masks)
    from transformers.initialization import no_init_weights

    with no_init_weights(), torch.random.fork_rng(devices=[]):
        config = build_config(spec.config)
        return builder.from_config(config, trust_remote_code=False, dtype=torch.float32)


def tensor_shapes(spec: specs.Transformers) -> dict[str, list[int]]:
    check_extra()
    memo = Memo(spec.config, spec.masks)
    if not (shapes := memo.read()):
        tensors = _without_weights(spec).state_dict()
        memo.write(shapes := {KEY_PREFIX + key: list(x.shape) for key, x in tensors.items()})
    return dict(shapes)


def build_original(spec: specs.Transformers, weights: Mapping[str, Tensor], copy: bool) -> Any:
    """The network with these weights. Without `copy` it shares them, and tied layers come apart."""
    model = _without_weights(spec)
    own = {KEY_PREFIX + key: tensor.dtype for key, tensor in model.state_dict().items()}
    tensors = {
        key.removeprefix(KEY_PREFIX): x.to(own.get(key, x.dtype)) for key, x in weights.items()
    }
    model.load_state_dict(tensors, assign=not copy)
    return model.eval()
