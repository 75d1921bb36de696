"""The anchors and pixel statistics that Detectron2 stored in its files up to version 0.4.

There they overrode the config, and later versions ignore them. So where the two differ, the right
answer depends on a version that the file does not record.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from objdet.checkpoints.recipe import Recipe
from objdet.errors import CheckpointError
from objdet.specs import RCNN, RetinaNet


def check_buffers(tensors: Mapping[str, Tensor], recipe: Recipe) -> None:
    network, pixels = recipe.spec.network, recipe.spec.preprocess
    assert isinstance(network, RCNN | RetinaNet)
    anchors = network.rpn.anchors if isinstance(network, RCNN) else network.anchors
    owner = "proposal_generator." if isinstance(network, RCNN) else ""
    keys = [f"{owner}anchor_generator.cell_anchors.{n}" for n in range(len(anchors.strides))]
    for level, key in enumerate(keys):
        corners = [[-w / 2, -h / 2, w / 2, h / 2] for w, h in anchors.cell(level)]
        if key in tensors and not _holds(tensors[key], corners):
            cells = [tensors[key] for key in keys if key in tensors]
            raise _conflict(key, _anchor_settings(cells), recipe)
    for key, values in (("pixel_mean", pixels.mean), ("pixel_std", pixels.std)):
        if key in tensors and not _holds(tensors[key], [list(values)]):
            raise _conflict(
                key, f"MODEL.{key.upper()}: {_rounded(tensors[key].flatten()[:3])}", recipe
            )


def _holds(stored: Tensor, rows: list[list[float]]) -> bool:
    """Whether the values are the same, to the precision that they were stored in."""
    expected = torch.tensor(rows, dtype=torch.float32).flatten()
    # Half precision keeps two or three digits, and configs round their values to about four.
    tolerance = 1e-2 if stored.element_size() < 4 else 1e-3
    return stored.numel() == len(expected) and stored.flatten().float().allclose(
        expected, tolerance
    )


def _anchor_settings(cells: list[Tensor]) -> str:
    """The lines of a config that would give these cells of corner boxes."""
    if any(cell.shape[1:] != (4,) for cell in cells):
        return "the MODEL.ANCHOR_GENERATOR that it was trained with"
    sides = [(cell[:, 2:] - cell[:, :2]).float() for cell in cells]
    sizes = [_rounded(side.prod(1).sqrt()) for side in sides]
    ratios = [_rounded(side[:, 1] / side[:, 0]) for side in sides]
    sizes, ratios = ([_distinct(row) for row in rows] for rows in (sizes, ratios))
    return f"MODEL.ANCHOR_GENERATOR.SIZES: {sizes} and ASPECT_RATIOS: {ratios}"


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]


def _distinct(values: list[float]) -> list[float]:
    """In order, without those that only rounding tells from an earlier one."""
    return [
        value
        for index, value in enumerate(values)
        if not any(math.isclose(value, other, rel_tol=1e-3) for other in values[:index])
    ]


def _conflict(key: str, settings: str, recipe: Recipe) -> CheckpointError:
    return CheckpointError(
        f"its stored {key} disagrees with {recipe.sources.anchors}. Detectron2 up to 0.4 trained "
        "and ran with the stored values; to use them, pass the file as the model, with a config "
        f"that has {settings}"
    )
