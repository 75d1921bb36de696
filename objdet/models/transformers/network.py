"""Any query-based detector that transformers implements."""

import json
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objdet import specs
from objdet.errors import ObjdetError, first_line
from objdet.models.base import Floats, Network, Output, Request, whole_image_mask
from objdet.models.dense import select_best_class
from objdet.models.detr import QueryHeads, decode_queries
from objdet.models.transformers.memo import Memo
from objdet.models.transformers.original import KEY_PREFIX, build_original, tensor_shapes
from objdet.models.transformers.probing import probe, probe_image
from objdet.models.transformers.rewrite import Config, Rewrite
from objdet.models.transformers.rf_detr import RfDetr
from objdet.models.transformers.rt_detr import DFine, RtDetr
from objdet.models.transformers.tensors import Tensors
from objdet.nn.digest import tensors_digest
from objdet.nn.foreign import adapt
from objdet.nn.layers import nchw
from objdet.nn.stages import stages_of
from objdet.ops import Ops
from objdet.ops.candidates import gather_rows
from objdet.ops.resize import Placement, Size, padded_size, resized_size
from objdet.results.masks import Mask
from objdet.results.rle import JUST_ABOVE_ZERO

# Large enough for every model to have as many cells as it has queries.
_PROBE_SIDE = 512
_REWRITES: dict[str, Callable[[Tensors, Config, Size], Rewrite]] = {
    "d_fine": DFine,
    "rf_detr": RfDetr,
    "rt_detr": RtDetr,
    "rt_detr_v2": RtDetr,
}


def _last_masks(head: Any, maps: Tensor, queries: Any, size: Any, skip_blocks: bool = False) -> Any:
    """RF-DETR makes masks for every decoder layer, and only training reads any but the last."""
    if skip_blocks:
        return None
    *earlier, last = queries
    return head(maps, [*(layer[:, :1] for layer in earlier), last], size)


def _masks_at(masks: Tensor, queries: Tensor) -> Tensor:
    return gather_rows(masks.flatten(2), queries).view(*queries.shape, *masks.shape[2:])


class Transformers(Network):
    """Once loaded, it has a `rewrite` that agrees with transformers, or else `wrapped`, its own."""

    outputs: Tensor
    wrapped: Any

    def __init__(self, spec: specs.Transformers, model: specs.ModelSpec) -> None:
        super().__init__(model)
        self.spec, self.preprocess = spec, model.preprocess
        self.rewrite: Rewrite | None = None
        self.register_buffer("outputs", torch.tensor(self.spec.outputs), persistent=False)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Before a load, as for any network, the tensors that it needs, without data."""
        if any(self.children()):
            return super().state_dict(*args, **kwargs)
        shapes = tensor_shapes(self.spec)
        return {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}

    def load(self, weights: Mapping[str, Tensor]) -> None:
        size = padded_size(self.preprocess, resized_size(self.preprocess, _PROBE_SIDE, _PROBE_SIDE))
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.rewrite = self._checked_rewrite(weights, size)
        # transformers' decoders make tensors on the host, which a CUDA graph cannot hold.
        self.replayable = self.rewrite is not None
        if self.rewrite:
            return
        self.wrapped, noise = self._for_predicting(weights), nchw(probe_image(size))
        fixed = isinstance(self.preprocess.size, specs.Stretch) or self.preprocess.canvas != (1, 1)
        try:
            adapt(self.wrapped, lambda: self.wrapped(pixel_values=noise).logits, fixed)
        except (RuntimeError, ValueError) as error:
            raise ObjdetError(
                f"this model cannot run on {size[1]} x {size[0]} pixels; "
                f"pass an image_size that suits it ({first_line(error)})"
            ) from error

    def _for_predicting(self, weights: Mapping[str, Tensor]) -> Any:
        original = build_original(self.spec, weights, copy=False).requires_grad_(False)
        if self.has_masks:
            original.segmentation_head = partial(_last_masks, original.segmentation_head)
        return original

    def _checked_rewrite(self, weights: Mapping[str, Tensor], size: Size) -> Rewrite | None:
        config = json.loads(self.spec.config)
        build = _REWRITES.get(config.get("model_type"))
        is_padded = self.preprocess.canvas != (1, 1)
        if not build or is_padded or not isinstance(self.preprocess.size, specs.Stretch):
            return None
        # Only a rewrite that agreed is remembered, with its stages' largest activations.
        memo = Memo(self.spec.config, self.spec.masks, size, tensors_digest(weights))
        try:
            rewrite = build(Tensors(weights, KEY_PREFIX), config, size)
            if not (magnitudes := memo.read()):
                memo.write(magnitudes := probe(rewrite, self._for_predicting(weights), size))
        except Exception as error:  # Another config or release can break either in any way.
            logging.getLogger("objdet").info(
                "objdet's own %s does not fit this model, so transformers' slower one runs it: %s",
                config["model_type"], first_line(error),
            )  # fmt: skip
            return None
        for name, stage in stages_of(rewrite).items():
            stage.largest_activation = magnitudes[name]
        return rewrite

    def load_unadapted(self, weights: Mapping[str, Tensor]) -> None:
        """Copy the tensors into transformers' own layers, which can learn. BatchNorm is frozen."""
        self.wrapped = build_original(self.spec, weights, copy=True)
        for module in self.eval().modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.requires_grad_(False)

    def heads(self, images: Tensor, sizes: Tensor | None = None) -> QueryHeads:
        if self.rewrite:
            heads: QueryHeads = self.rewrite(images)
            return heads
        found = self.wrapped(**self.inputs(images, sizes))
        masks = partial(_masks_at, found.pred_masks) if self.has_masks else None
        return QueryHeads(found.logits, found.pred_boxes, masks)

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
