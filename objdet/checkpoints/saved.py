"""objdet's own format: a safetensors file with a JSON description in its metadata.

Every later release must read every earlier version; docs/checkpoints.md has the layout.
"""

import json
from os import PathLike

import torch
from pydantic import ValidationError

from objdet.checkpoints.containers.reading import SAVED_KEY, Checkpoint
from objdet.checkpoints.convert import check_weights
from objdet.checkpoints.migrations import key_from_version_1, spec_from_version_1
from objdet.checkpoints.parts import ModelParts
from objdet.checkpoints.problems import first_problem
from objdet.errors import CheckpointError, ObjdetError
from objdet.files.atomic import write_file
from objdet.files.paths import expand_home
from objdet.specs import ModelSpec, Spec

FORMAT_VERSION = 2


class _Description(Spec):
    format_version: int
    name: str
    labels: tuple[str, ...]
    spec: ModelSpec


def save_model(parts: ModelParts, path: str | PathLike[str]) -> None:
    """Write a model in fp32. A file already at `path` stays whole until the new one is."""
    from safetensors.torch import save

    path = expand_home(path)
    if path.suffix.lower() != ".safetensors":
        raise ObjdetError(f"cannot save to {path}: the name must end in .safetensors")
    description = _Description(
        format_version=FORMAT_VERSION, name=parts.name, labels=parts.labels, spec=parts.spec
    )
    tensors = {
        key: tensor.detach().to(
            "cpu", torch.float32, copy=True, memory_format=torch.contiguous_format
        )
        for key, tensor in parts.weights.items()
    }
    # Defaults are written out too, so that a later change of default cannot alter this model.
    data = save(tensors, {SAVED_KEY: json.dumps(description.model_dump(mode="json"))})
    write_file(path, data, "save")


def is_saved_model(checkpoint: Checkpoint) -> bool:
    return SAVED_KEY in checkpoint.extras


def read_saved_model(checkpoint: Checkpoint) -> ModelParts:
    try:
        content = json.loads(checkpoint.extras[SAVED_KEY])
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"it has format version {version}, and this objdet reads up to {FORMAT_VERSION}; "
                "upgrade objdet"
            )
        if version == 1:
            content["spec"] = spec_from_version_1(content["spec"])
        description = _Description.model_validate(content)
    except ValidationError as error:
        raise CheckpointError(f"its description is damaged: {first_problem(error)}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f"its description is damaged: {error!r}") from error
    spec, labels = description.spec, description.labels
    if len(labels) != spec.classes:
        raise CheckpointError(f"it has {len(labels)} names for {spec.classes} classes")
    # Building the network takes time for each block, so a wild count must not get that far.
    if (blocks := spec.network.depth) > len(checkpoint.tensors):
        raise CheckpointError(f"its description has {blocks} blocks, more than it has tensors")
    weights = {key: tensor.float() for key, tensor in checkpoint.tensors.items()}
    if version == 1:
        weights = {key_from_version_1(key, spec.network.family): weights[key] for key in weights}
    try:
        check_weights(spec, weights)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"its description is of no possible network: {error!r}") from error
    return ModelParts(description.name, spec, weights, labels)
