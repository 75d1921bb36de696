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
from objdet.nn.stages import CALIBRATED_REGIONS, Stage, stages_of
from objdet.options import Settings
from objdet.runtime.engine import Engine
from objdet.specs import Thresholds

MAX_IMAGES = 100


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

    def record(name: str, stage: Stage, inputs: tuple[Tensor, ...]) -> None:
        kept = map(stage.calibration_sample, inputs)
        samples[name].append([x.to(torch.bfloat16, copy=True) for x in kept])

    hooks = [
        stage.register_forward_pre_hook(partial(record, name))
        for name, stage in stages_of(engine.network).items()
        if stage.quantisable
    ]
    thresholds = Thresholds(min_score=0.05, max_detections=CALIBRATED_REGIONS)
    settings = Settings.for_all_classes(thresholds, engine.network.classes)
    for photo in photos:
        engine.submit([engine.prepare(read_image(photo))], settings)()
    for hook in hooks:
        hook.remove()
    return samples
