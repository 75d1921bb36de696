"""Typical inputs for each stage, from which int8 ranges are set."""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from objdet.errors import ObjdetError
from objdet.files.listing import list_images
from objdet.images import read_image
from objdet.nn.layers import Stage, stages_of
from objdet.runtime.engine import Engine, Settings
from objdet.specs import Thresholds

MAX_IMAGES = 100
# R-CNN's heads see hundreds of regions an image, and the best few are as telling.
_MAX_REGIONS = 32


def calibration_images(folder: str | os.PathLike[str]) -> list[Path]:
    """At most `MAX_IMAGES`, spread evenly over the folder."""
    paths = list(list_images(folder))
    if not paths:
        raise ObjdetError(f"the calibration folder {folder} holds no images")
    count = min(MAX_IMAGES, len(paths))
    return [paths[index * len(paths) // count] for index in range(count)]


def stage_inputs(engine: Engine, photos: list[Path]) -> dict[str, list[list[Tensor]]]:
    """What each quantisable stage is given while the engine predicts `photos`."""
    samples: dict[str, list[list[Tensor]]] = defaultdict(list)

    def record(name: str, _: Stage, inputs: tuple[Tensor, ...]) -> None:
        samples[name].append([x[:_MAX_REGIONS].to(torch.bfloat16, copy=True) for x in inputs])

    hooks = [
        stage.register_forward_pre_hook(partial(record, name))
        for name, stage in stages_of(engine.network).items()
        if stage.quantisable
    ]
    thresholds = Thresholds(min_score=0.05, max_detections=_MAX_REGIONS)
    settings = Settings(thresholds, (True,) * engine.network.classes)
    for photo in photos:
        engine.submit([engine.prepare(read_image(photo))], settings)()
    for hook in hooks:
        hook.remove()
    return samples
