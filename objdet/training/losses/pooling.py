"""RoIAlign with a cheap backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from objdet.ops.roi_align import pyramid_levels, roi_align
from objdet.specs import Pooler


def roi_align_by_kind(
    maps: Sequence[Tensor], boxes: Tensor, pooler: Pooler, finest_stride: int
) -> Tensor:
    """`roi_align`, called apart for boxes that share a level and a number of samples.

    Given them all at once, its backward pass copies the whole gradient for each such kind.
    """
    levels = pyramid_levels(boxes, pooler)[..., None]
    samples = ((boxes[..., 2:] - boxes[..., :2]) / (finest_stride * pooler.size << levels)).ceil()
    images = torch.arange(len(boxes), device=boxes.device)[:, None, None].expand_as(levels)
    fields = [images, levels] if pooler.sampling_ratio else [images, levels, samples.long()]
    kinds, kind_of = torch.cat(fields, -1).flatten(0, 1).unique(dim=0, return_inverse=True)
    by_image = list(zip(*(level.split(1) for level in maps), strict=True))
    pooled = [
        roi_align(
            by_image[image], boxes.flatten(0, 1)[None, kind_of == kind], pooler, finest_stride
        )
        for kind, image in enumerate(kinds[:, 0].tolist())
    ]
    return torch.cat(pooled).index_select(0, kind_of.argsort(stable=True).argsort())
