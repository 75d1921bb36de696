"""One hash that tells models apart."""

import hashlib
import json

import torch

from objdet.checkpoints.parts import ModelParts


def fingerprint(parts: ModelParts) -> str:
    """Fields at their defaults are left out, so that a new field does not change old hashes."""
    spec = parts.spec.model_dump(mode="json", exclude_defaults=True)
    digest = hashlib.sha256(json.dumps([spec, parts.labels], sort_keys=True).encode())
    for key, tensor in sorted(parts.weights.items()):
        digest.update(key.encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
