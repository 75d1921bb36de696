"""Small photo trees, and a stand-in model for the tests that are about files, not networks."""

import json
import os
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from objdet import Frame, Mask, ObjdetError, Result, read_image
from objdet.runtime.target import Target
from objdet.specs import Thresholds

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")


def make_photos(folder: Path, *names: str, size=(64, 48)) -> Path:
    """A different picture under each name, whose brightness tells them apart."""
    for number, name in enumerate(names):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number).integers(0, 40, (*size[::-1], 3))
        Image.fromarray((noise + 20 + number * 17 % 190).astype(np.uint8)).save(path)
    return folder


def make_video(path: Path, frames: int) -> Path:
    import av

    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("mpeg4", rate=10, width=64, height=48)
        for number in range(frames):
            pixels = np.random.default_rng(number).integers(0, 60, (48, 64, 3)) + number * 4
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.astype(np.uint8))))
        container.mux(stream.encode())
    return path


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def snapshot(folder: Path) -> dict[str, bytes]:
    """The content of every file, but for the empty ones that runs lock."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def box_mask(box, width, height) -> Mask:
    return Mask.from_grid(np.ones((64, 64), np.float32), box, width=width, height=height)


def ring_and_island(width, height):
    """A mask with a hole, and a second part in the image's last corner."""
    y, x = np.mgrid[:height, :width]
    radius = np.hypot(x - height / 2, y - height / 2) / height
    return ((radius > 0.2) & (radius < 0.52)) | ((x > 0.85 * width) & (y > 0.6 * height))


@dataclass
class StandIn:
    """Finds one object in the top left quarter, scored by brightness, and nothing in the dark.

    Like a real model, it returns a batch out of order. It is interrupted after `limit` images.
    """

    labels: tuple[str, ...] = ("cat", "dog")
    fingerprint: str = "stand-in"
    name: str = "stand_in"
    precision: str = "fp32"
    requested: Target = field(default_factory=lambda: Target(precision="fp32"))
    has_masks: bool = True
    rescores: bool = False
    limit: int | None = None
    thresholds: Thresholds = field(default_factory=Thresholds)
    seen: list = field(default_factory=list)

    @property
    def parts(self):
        return SimpleNamespace(spec=SimpleNamespace(network=SimpleNamespace(uses_nms=True)))

    def for_evaluation(self):
        return self

    def predict(self, image) -> Result:
        if len(self.seen) == self.limit:
            raise KeyboardInterrupt
        pixels = read_image(image)
        self.seen.append(image)
        height, width = pixels.shape[:2]
        score = float(pixels.mean()) / 255
        box = (0, 0, width / 2, height / 2)
        result = Result(
            [box],
            [score],
            [1],
            labels=self.labels,
            width=width,
            height=height,
            masks=[box_mask(box, width, height)] if self.has_masks else None,
            mask_scores=[score / 2] if self.rescores else None,
        )
        if isinstance(image, Frame):
            result = result.at_frame(image.index, image.time)
        return result[result.scores > 0.01]

    def predict_many(self, images, **options):
        return map(self.predict, images)

    def predict_batches(self, images, *, batch_size=None, **options):
        numbered = enumerate(images)
        while batch := list(islice(numbered, batch_size or 2)):
            yield [(position, self._outcome(image)) for position, image in reversed(batch)]

    def _outcome(self, image):
        try:
            return self.predict(image)
        except ObjdetError as error:
            return error


def in_child(function) -> int:
    """The exit status of a forked process that runs `function`."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 1
    try:
        function()
        status = 0
    finally:
        os._exit(status)


def never_loaded():
    raise AssertionError("the model was loaded before the input was checked")
