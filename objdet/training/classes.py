"""Giving a trained model a dataset's classes."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from objdet import specs
from objdet.checkpoints.parts import ModelParts
from objdet.datasets import Dataset
from objdet.evaluation.classes import name_keys
from objdet.models import build_network
from objdet.nn.layers import ClassRows, Layer
from objdet.training.losses.transformers import with_classes


def for_dataset(parts: ModelParts, dataset: Dataset) -> ModelParts:
    """A class starts from the old one of its name, or else from the mean of the old ones."""
    sources = old_classes(parts, dataset)
    if isinstance(parts.spec.network, specs.Transformers):
        return ModelParts(
            parts.name, *with_classes(parts.spec, parts.weights, sources), dataset.labels
        )

    spec = parts.spec.replace(classes=len(sources), unused_classes=0)
    if isinstance(spec.network, specs.RCNN) and spec.network.mask_head and not has_masks(dataset):
        logging.getLogger("objdet").warning("the dataset has no masks, so the model will have none")
        spec = spec.replace(network=spec.network.replace(mask_head=None))
    network = build_network(spec)
    weights = {key: parts.weights[key] for key in network.state_dict()}
    for name, layer in network.named_modules():
        if isinstance(layer, Layer) and layer.class_rows:
            for key in (f"{name}.weight", f"{name}.bias"):
                weights[key] = _rows(weights[key], layer.class_rows, parts.spec.classes, sources)
    return ModelParts(parts.name, spec, weights, dataset.labels)


def old_classes(parts: ModelParts, dataset: Dataset) -> list[int | None]:
    """For each of the dataset's classes, the model's of that name."""
    key_of = name_keys(parts.labels)
    old_ids = {key_of(label): class_id for class_id, label in enumerate(parts.labels)}
    return [old_ids.get(key_of(label)) for label in dataset.labels]


def has_masks(dataset: Dataset) -> bool:
    """Whether any image has objects, and a mask for each."""
    return any(one.segmentations and None not in one.segmentations for one in dataset.samples)


def _rows(tensor: Tensor, layout: ClassRows, classes: int, sources: Sequence[int | None]) -> Tensor:
    old = tensor.unflatten(0, (layout.groups, -1, layout.fields))
    mean = old[:, :classes].mean(1)
    if layout.background and tensor.ndim == 1:
        # Under a softmax, the new classes share the weight that all the old ones had.
        mean = mean + math.log(classes / len(sources))
    rows = [mean if source is None else old[:, source] for source in sources]
    if layout.background:
        rows.append(old[:, -1])
    return torch.stack(rows, dim=1).flatten(0, 2)
