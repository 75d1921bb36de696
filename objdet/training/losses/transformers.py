"""Training the detectors that transformers implements, through their own losses."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from objdet import specs
from objdet.models.transformers import Transformers
from objdet.training.losses.base import Loss, Optimiser, Target, Terms, in_fp32
from objdet.training.losses.detr import relative_boxes

MODEL_TYPES = ("d_fine", "detr", "rf_detr", "rt_detr_v2")
# These have a row for each class. Some end in one more, for the background or for padding.
_PER_CLASS = r"(class_embed|score_head|class_labels_classifier)(\.\d+)?\.(weight|bias)$"
# New rows differ from each other by this share of the old rows' spread.
_NEW_ROW_NOISE = 0.1


class LossCall(NamedTuple):
    """A model's loss, and what the model passed to it: raw outputs, the labels and its config."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class TransformersLoss(Loss):
    """For a network that `load_unadapted` filled. A batch trains masks if all its objects have one.

    Dropout and denoising queries, in `heads`, draw from torch's global generator.
    """

    optimiser = Optimiser("adamw", 1e-4, 16, 1e-4, max_gradient_norm=0.1, backbone_share=0.1)
    network: Transformers

    def __init__(self, network: Transformers, spec: specs.ModelSpec) -> None:
        super().__init__(network)

    def heads(self, images: Tensor, sizes: Tensor, targets: Sequence[Target]) -> LossCall:
        model = self.network.wrapped.train()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        targets = [target.ordinary() for target in targets]
        labels = [
            {"class_labels": self.network.outputs[one.classes], "boxes": relative_boxes(one, size)}
            for one, size in zip(targets, sizes, strict=True)
        ]
        if self.network.has_masks:
            if {target.masks is not None for target in targets if len(target.boxes)} == {True}:
                none = images.new_zeros(0, *images.shape[1:3])
                for label, target in zip(labels, targets, strict=True):
                    label["masks"] = (none if target.masks is None else target.masks).float()
            else:
                # The detector within it. With no object, its own loss would be an empty tensor.
                model = model.model

        # The model calls its loss within its forward, where that would run under autocast.
        own = model.loss_function
        model.loss_function = lambda *args, **kwargs: (LossCall(own, args, kwargs), None, None)
        try:
            call: LossCall = model(**self.network.inputs(images, sizes), labels=labels).loss
        finally:
            model.loss_function = own
        return call

    def forward(
        self, heads: LossCall, sizes: Tensor, targets: Sequence[Target], generator: torch.Generator
    ) -> Terms:
        args, kwargs = pytree.tree_map_only(Tensor, _widened, (heads.args, heads.kwargs))
        # Its matcher raises an error for these, where the caller looks at the loss.
        for output in pytree.tree_leaves((args, kwargs)):
            if isinstance(output, Tensor) and output.requires_grad and not output.isfinite().all():
                return {"total": output.sum()}
        # Masks are compared at random points.
        seed = torch.randint(2**62, (), generator=generator)
        with in_fp32(sizes), torch.random.fork_rng([] if sizes.is_cpu else [sizes.device]):
            torch.manual_seed(seed)
            total, *_ = heads.function(*args, **kwargs)
        return {"total": total}


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def with_classes(
    spec: specs.ModelSpec, weights: Mapping[str, Tensor], sources: Sequence[int | None]
) -> tuple[specs.ModelSpec, dict[str, Tensor]]:
    """The model with one class for each of `sources`: the old class to start from, or None.

    A new class starts near the mean of the old ones, which responds to objects of any kind. These
    models choose their queries by class score, so random rows would also spoil the boxes.
    """
    network = spec.network
    assert isinstance(network, specs.Transformers)
    settings = json.loads(network.config)
    old_count, names = len(settings["id2label"]), [f"LABEL_{i}" for i in range(len(sources))]
    settings["id2label"] = dict(enumerate(names))
    settings["label2id"] = {name: index for index, name in enumerate(names)}

    def resized(table: Tensor) -> Tensor:
        old = table[list(network.outputs)]
        # One seed for all, since a layer that is shared has several keys.
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(len(sources), *old.shape[1:], generator=generator)
        rows = old.mean(0) + noise * _NEW_ROW_NOISE * old.std(correction=0)
        for row, source in enumerate(sources):
            if source is not None:
                rows[row] = old[source]
        return torch.cat([rows, table[old_count:]])

    tensors = {key: resized(x) if re.search(_PER_CLASS, key) else x for key, x in weights.items()}
    changed = network.replace(config=json.dumps(settings), outputs=tuple(range(len(sources))))
    return spec.replace(network=changed, classes=len(sources), unused_classes=0), tensors
