"""Any query-based detector that transformers implements."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objdet import specs
from objdet.errors import CheckpointError, ObjdetError, first_line, import_extra
from objdet.models.base import Floats, Network, Output, Request, whole_image_mask
from objdet.models.dense import select_best_class
from objdet.models.detr import QueryHeads, decode_queries
from objdet.nn.foreign import adapt
from objdet.nn.layers import nchw
from objdet.ops import Ops
from objdet.ops.resize import Placement, padded_size, resized_size
from objdet.results.masks import Mask
from objdet.results.rle import JUST_ABOVE_ZERO

# Large enough for every model to have as many cells as it has queries.
_PROBE_SIDE = 512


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


def _last_masks(head: Any, maps: Tensor, queries: Any, size: Any, skip_blocks: bool = False) -> Any:
    """RF-DETR makes masks for every decoder layer, and only training reads any but the last."""
    if skip_blocks:
        return None
    *earlier, last = queries
    return head(maps, [*(layer[:, :1] for layer in earlier), last], size)


class Transformers(Network):
    # Its decoders make tensors on the host, which a CUDA graph cannot hold.
    replayable = False
    outputs: Tensor

    def __init__(self, spec: specs.Transformers, model: specs.ModelSpec) -> None:
        super().__init__(model)
        self.spec, self.preprocess = spec, model.preprocess
        builder = model_class(self.has_masks)
        from transformers.initialization import no_init_weights

        with no_init_weights(), torch.random.fork_rng(devices=[]):
            config = build_config(self.spec.config)
            self.wrapped = builder.from_config(config, trust_remote_code=False, dtype=torch.float32)
        self.register_buffer("outputs", torch.tensor(self.spec.outputs), persistent=False)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        super().load({key: tensor.to(own[key].dtype) for key, tensor in weights.items()})
        self.eval().requires_grad_(False)
        if self.has_masks:
            self.wrapped.segmentation_head = partial(_last_masks, self.wrapped.segmentation_head)
        fixed = isinstance(self.preprocess.size, specs.Stretch) or self.preprocess.canvas != (1, 1)
        size = padded_size(self.preprocess, resized_size(self.preprocess, _PROBE_SIDE, _PROBE_SIDE))
        noise = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0)).float()
        try:
            adapt(self.wrapped, lambda: self.wrapped(pixel_values=noise).logits, fixed)
        except (RuntimeError, ValueError) as error:
            raise ObjdetError(
                f"this model cannot run on {size[1]} x {size[0]} pixels; "
                f"pass an image_size that suits it ({first_line(error)})"
            ) from error

    def load_unadapted(self, weights: Mapping[str, Tensor]) -> None:
        """Copy the tensors into transformers' own layers, which can learn. BatchNorm is frozen."""
        self.load_state_dict(weights)
        for module in self.eval().modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.requires_grad_(False)

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> QueryHeads:
        found = self.wrapped(**self.inputs(images, sizes))
        return QueryHeads(
            found.logits, found.pred_boxes, found.pred_masks if self.has_masks else None
        )

    def inputs(self, images: Tensor, sizes: Tensor | None) -> dict[str, Tensor]:
        """The keywords of transformers' own forward."""
        inputs = {"pixel_values": nchw(images)}
        is_padded = self.preprocess.canvas != (1, 1)
        if is_padded and self.wrapped.config.model_type != "yolos" and sizes is not None:
            rows, columns = (torch.arange(side, device=images.device) for side in images.shape[1:3])
            widths, heights = sizes.T[..., None, None]
            inputs["pixel_mask"] = ((rows[:, None] < heights) & (columns < widths)).long()
        return inputs

    def decode(self, heads: QueryHeads, request: Request, limit: int, ops: Ops) -> Output:
        if self.spec.activation == "softmax":
            scores = heads.logits.softmax(-1)[..., self.outputs]
            top = select_best_class(scores, request.min_scores, scores.shape[1], ops)
        else:
            scores = heads.logits[..., self.outputs].sigmoid()
            top = ops.select(scores, request.min_scores, max(limit, scores.shape[1]))
        return decode_queries(heads, top, request, limit, ops)

    def place_mask(self, grid: Floats, box: Floats, placement: Placement) -> Mask:
        height, width = placement.photo
        inside = grid.astype(np.float32) > 0
        columns, rows = (np.flatnonzero(inside.any(axis)).tolist() or [0] for axis in (0, 1))
        cells = columns[0], rows[0], columns[-1], rows[-1]
        return whole_image_mask(grid, cells, width, height, JUST_ABOVE_ZERO)
