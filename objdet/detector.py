"""`objdet.load`, and the model that it returns."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from PIL import Image

from objdet.checkpoints.parts import ModelParts
from objdet.checkpoints.resolve import ConfigSource, resolve
from objdet.checkpoints.saved import save_model
from objdet.errors import ObjdetError
from objdet.files.listing import list_images
from objdet.images import Frame, ImageSource, source_path
from objdet.labels import LabelSource
from objdet.options import Classes, MinScore, Options, Settings, choose_settings, whole_number
from objdet.results import Result
from objdet.runtime.batching import reorder
from objdet.runtime.fingerprint import fingerprint
from objdet.runtime.pipeline import Outcome, Pipeline, blaming_the_image, own_pixels
from objdet.runtime.target import Backend, Precision, Target
from objdet.specs import Thresholds
from objdet.tiling.merge import without_rival_classes
from objdet.tiling.plan import predict_tiled
from objdet.video import VIDEO_SUFFIXES, read_frames

Images = Iterable[ImageSource] | str | os.PathLike[str]


class Detector:
    """A loaded model. Threads may share one, and it can be pickled, weights included.

    `device`, `precision` and `backend` say what was chosen, and `requested` what was asked for.
    `thresholds` holds the defaults, and `parts` the model as data.
    """

    def __init__(
        self, parts: ModelParts, target: Target, thresholds: Thresholds | None = None
    ) -> None:
        chosen = target.settle(parts.spec)
        self.parts, self.requested = parts, target
        self.pipeline = Pipeline(parts, chosen)
        self.name, self.labels = parts.name, parts.labels
        self.device, self.precision, self.backend = chosen.device, chosen.precision, chosen.backend
        self.has_masks = self.pipeline.engine.network.has_masks
        self.thresholds = thresholds or parts.spec.default_thresholds
        self._fingerprint: str | None = None

    def predict(
        self,
        image: ImageSource,
        *,
        min_score: MinScore | None = None,
        iou_threshold: float | None = None,
        max_detections: int | None = None,
        classes: Classes | None = None,
        merge_classes: bool = False,
        tile: int | None = None,
    ) -> Result:
        """Find the objects in a path, bytes, a binary file, a PIL image, an array or a tensor.

        `None` means the model's own setting. `min_score` may map some classes to thresholds of
        their own. `classes` takes names or ids, and applies before `max_detections`. With
        `merge_classes`, overlapping boxes of different classes count as one object. With `tile`,
        overlapping squares of that side are searched as well as the whole image, and
        `max_detections` holds for each of them.
        """
        options = Options(
            min_score=min_score,
            iou_threshold=iou_threshold,
            max_detections=max_detections,
            classes=classes,
            merge_classes=merge_classes,
            tile=tile,
        )
        settings = choose_settings(self.thresholds, self.labels, options)
        if tile is not None:
            return self._tiled(image, settings, self.pipeline.engine.batch_size)
        return self.pipeline.start([self.pipeline.read(image, settings)], settings)()[0]

    def predict_many(
        self,
        images: Images,
        *,
        batch_size: int | None = None,
        on_error: Callable[[Any, ObjdetError], object] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[Result]:
        """Lazily, and in order, the results for any iterable of images, a folder or a video.

        A broken image raises, unless `on_error(source, error)` is given: then it is passed over.
        """
        sources: dict[int, ImageSource] = {}

        def remembered(images: Iterable[ImageSource]) -> Iterator[ImageSource]:
            for position, source in enumerate(images):
                sources[position] = source
                yield source

        def results(outcomes: Iterable[Outcome]) -> Iterator[Result]:
            for position, outcome in enumerate(outcomes):
                source = sources.pop(position)
                if isinstance(outcome, Result):
                    yield outcome
                elif on_error is None:
                    raise outcome
                else:
                    on_error(source, outcome)

        batches = self.predict_batches(remembered(_each(images)), batch_size=batch_size, **options)
        return results(reorder(batches))

    def predict_batches(
        self, images: Images, *, batch_size: int | None = None, **options: Unpack[Options]
    ) -> Iterator[list[tuple[int, Outcome]]]:
        """Each batch as soon as it ends: positions in `images`, with their results or errors."""
        settings, sources = choose_settings(self.thresholds, self.labels, options), _each(images)
        default = self.pipeline.engine.batch_size
        size = default if batch_size is None else whole_number("batch_size", batch_size)
        if settings.tile is None:
            return self.pipeline.batches(sources, settings, size)

        def outcome(source: ImageSource) -> Outcome:
            try:
                return self._tiled(source, settings, size)
            except ObjdetError as error:
                return error

        return ([(position, outcome(source))] for position, source in enumerate(sources))

    def for_evaluation(self) -> "Detector":
        """The same model, with the settings behind its published AP as its defaults."""
        twin = copy.copy(self)
        twin.thresholds = self.parts.spec.evaluation_thresholds
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.safetensors` file, in full precision, that `objdet.load` opens."""
        save_model(self.parts, path)

    @property
    def fingerprint(self) -> str:
        """A hash of the weights, the architecture and the labels."""
        # Not a cached_property, whose lock in Python 3.11 a forked child could inherit.
        if self._fingerprint is None:
            self._fingerprint = fingerprint(self.parts)
        return self._fingerprint

    def __repr__(self) -> str:
        path = self.pipeline.engine.path
        return (
            f"Detector({self.name!r}, classes={len(self.labels)}, masks={self.has_masks}, "
            f"device={self.device!r}, precision={self.precision!r}, backend={self.backend!r}"
            + (f", cuda_path={path!r})" if path else ")")
        )

    def __copy__(self) -> "Detector":
        twin = object.__new__(Detector)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # Each "auto" is settled anew, since the other end may have other hardware.
        return Detector, (self.parts, self.requested, self.thresholds)

    def _tiled(self, image: ImageSource, settings: Settings, batch_size: int) -> Result:
        def predict_tiles(tiles: Iterable[ImageSource]) -> Iterator[Result]:
            for outcome in reorder(batches(tiles)):
                if isinstance(outcome, ObjdetError):
                    raise outcome
                yield outcome

        batches = partial(self.pipeline.batches, settings=settings, batch_size=batch_size)
        assert settings.tile is not None
        with blaming_the_image(path := source_path(image)):
            result = predict_tiled(own_pixels(image), settings.tile, predict_tiles, source=path)
        if settings.merge_classes:
            result = without_rival_classes(result, settings.thresholds.iou_threshold)
        return result.at_frame(image.index, image.time) if isinstance(image, Frame) else result


def load(
    model: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    config: ConfigSource | None = None,
    labels: LabelSource | None = None,
    image_size: int | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    backend: Backend = "auto",
    calibration: str | os.PathLike[str] | None = None,
) -> Detector:
    """Load a zoo model by name, a checkpoint by path, or `hf:ID_OR_FOLDER`.

    `weights` puts a local file in a zoo architecture, and `config` is a checkpoint's training
    config: a file, a dict, or "defaults" for a torchvision model built with no other arguments.
    `labels` is a list of class names, a text file of them, or a COCO annotation file.
    `image_size` is the side of a square input, or else the shorter side. `precision="int8"` needs
    `calibration`, a folder of typical images.
    """
    target = Target(str(device), precision, backend, calibration)
    target.settle()  # A missing device is reported before any download.
    parts = resolve(model, weights=weights, config=config, labels=labels, image_size=image_size)
    with torch.device("cpu"):  # Whatever default device the application has set.
        return Detector(parts, target)


def _each(images: Images) -> Iterable[ImageSource]:
    if isinstance(images, str | os.PathLike):
        if Path(images).is_dir():
            return list_images(images)
        if Path(images).suffix.lower() in VIDEO_SUFFIXES:
            return read_frames(images)
        raise ObjdetError(f"{images} is not a folder or a video; for one image, call predict")
    # Iterating over one image would treat each of its rows, or bytes, as an image.
    one_array = isinstance(images, np.ndarray | torch.Tensor) and images.ndim in (2, 3)
    one_file = isinstance(images, bytes | Image.Image) or hasattr(images, "readinto")
    if one_array or one_file or not isinstance(images, Iterable):
        raise ObjdetError("predict_many takes several images or a folder; for one, call predict")
    return images
