"""From a dataset to augmented batches."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as transforms

from objdet.datasets.records import Sample
from objdet.images import read_image
from objdet.ops.resize import Normaliser, Size, place, resized_size
from objdet.runtime.engine import as_tensor
from objdet.specs import Preprocess
from objdet.training.losses import Target

MaskSource = Literal["labels", "boxes"] | None

_CACHE_BYTES = 2 * 2**30
# Images are sorted by shape within this many batches, since those of a batch take one size.
_SORTED_BATCHES = 16
_ZOOM, _SHIFT = 1.25, 0.1
_LEAST_VISIBLE = 0.25
_COLOURS = v2.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2)


class Batch(NamedTuple):
    """`images` are normalised NHWC, and `sizes` each one's width and height before padding."""

    images: Tensor
    sizes: Tensor
    targets: list[Target]
    samples: list[Sample]


class Batches:
    """Each step's batch, which depends only on the seed, the step and torch's random state.

    `masks` says where they come from: the "labels", the filled "boxes", or None for nowhere.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        largest: Preprocess,
        batch_size: int,
        seed: int,
        *,
        masks: MaskSource,
        augment: bool,
        mirror: bool,
    ) -> None:
        self.samples, self.largest, self.seed = samples, largest, seed
        self.batch_size = min(batch_size, len(samples))
        self.steps_per_epoch = math.ceil(len(samples) / self.batch_size)
        self.masks, self.augment, self.mirror = masks, augment, augment and mirror
        self._cache: dict[Sample, Tensor] = {}
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def read_all(self, others: Sequence[Sample]) -> None:
        """Decode every image, so that a broken one shows now, and keep those that fit in memory."""
        room = _CACHE_BYTES
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for sample, pixels in zip(
                self.samples, pool.map(self._read, self.samples), strict=True
            ):
                if (room := room - pixels.numel()) > 0:
                    self._cache[sample] = pixels
            list(pool.map(lambda sample: read_image(sample.path).shape, others))

    def make(self, step: int, spec: Preprocess, device: torch.device) -> Batch:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._shuffle(epoch)
        samples = [self.samples[index] for index in self._order[position]]
        # A size that prediction really uses, since DETR's positions depend on the last pixel.
        middle = samples[len(samples) // 2]
        placement = place(spec, middle.height, middle.width)
        height, width = size = placement.size
        images = torch.empty(len(samples), *placement.canvas, 3, device=device)
        normalise, targets = Normaliser(spec).to(device), []
        for canvas, sample in zip(images, samples, strict=True):
            pixels, (boxes, classes, crowds, masks) = self._example(sample, size)
            normalise(pixels.permute(1, 2, 0).to(device), normalise.pad(canvas, placement))
            if masks is not None:
                padding = [0, canvas.shape[1] - width, 0, canvas.shape[0] - height]
                masks = torch.nn.functional.pad(masks, padding).to(device)
            targets.append(Target(boxes.to(device), classes.to(device), crowds.to(device), masks))
        sizes = images.new_tensor([[width, height]] * len(samples))
        return Batch(images, sizes, targets, samples)

    def _shuffle(self, epoch: int) -> np.ndarray:
        """[steps, batch size] indices. A few images come twice, to fill the last batch."""
        random = np.random.default_rng([self.seed, epoch])
        count = self.steps_per_epoch * self.batch_size
        order = np.resize(random.permutation(len(self.samples)), count)
        shapes = np.array([sample.width / sample.height for sample in self.samples])[order]
        chunks = np.arange(count) // (_SORTED_BATCHES * self.batch_size)
        return random.permutation(order[np.lexsort((shapes, chunks))].reshape(-1, self.batch_size))

    def _read(self, sample: Sample) -> Tensor:
        pixels = as_tensor(read_image(sample.path)).permute(2, 0, 1)
        size = resized_size(self.largest, sample.height, sample.width)
        smaller: Tensor = transforms.resize(pixels, list(map(min, size, pixels.shape[1:])))
        return smaller

    def _example(self, sample: Sample, size: Size) -> tuple[Tensor, Target]:
        """Zoom, shift, mirror and recolour an image, with its objects."""
        pixels = self._cache[sample] if sample in self._cache else self._read(sample)
        height, width = pixels.shape[1:]
        is_moved = self.augment and torch.rand(()) < 0.5
        window = _random_window(height, width) if is_moved else (0, 0, height, width)
        top, left, rows, columns = window
        pixels = transforms.resized_crop(pixels, *window, list(size))
        if self.augment:
            pixels = _COLOURS(pixels)

        limits = torch.tensor([sample.width, sample.height] * 2)
        boxes = torch.from_numpy(sample.boxes).float().div(limits).clamp(0, 1)
        boxes = boxes * torch.tensor([width, height] * 2) - torch.tensor([left, top] * 2)
        boxes = boxes / torch.tensor([columns, rows] * 2)
        visible = boxes.clamp(0, 1)
        kept = _areas(visible) > _LEAST_VISIBLE * _areas(boxes)
        boxes = visible * torch.tensor(size[::-1] * 2)

        masks = None
        if self.masks == "boxes":
            masks = _filled(boxes, size)
        elif self.masks and None not in sample.segmentations:
            masks = torch.zeros(len(boxes), *size, dtype=torch.bool)
            for out, mask in zip(masks, filter(None, sample.masks()), strict=True):
                grey = torch.from_numpy(mask.to_numpy())[None].byte() * 255
                grey = transforms.resize(grey, [height, width])
                out.copy_(transforms.resized_crop(grey, *window, list(size))[0] > 127)
        if self.mirror and torch.rand(()) < 0.5:
            pixels = transforms.horizontal_flip(pixels)
            boxes[:, ::2] = size[1] - boxes[:, [2, 0]]
            masks = None if masks is None else transforms.horizontal_flip(masks)
        classes, crowds = torch.from_numpy(sample.class_ids), torch.from_numpy(sample.is_crowd)
        return pixels, Target(boxes, classes, crowds, masks).take(kept)


def _random_window(height: int, width: int) -> tuple[int, int, int, int]:
    """Top, left, height and width. It may overhang the image."""
    zoom, down, across = (2 * torch.rand(3) - 1).tolist()
    rows, columns = (max(1, round(side * _ZOOM**zoom)) for side in (height, width))
    top = (height - rows) / 2 + down * _SHIFT * height
    left = (width - columns) / 2 + across * _SHIFT * width
    return round(top), round(left), rows, columns


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _filled(boxes: Tensor, size: Size) -> Tensor:
    ys, xs = (torch.arange(side) + 0.5 for side in size)
    x1, y1, x2, y2 = boxes.split(1, dim=1)
    rows, columns = (ys >= y1) & (ys < y2), (xs >= x1) & (xs < x2)
    return torch.logical_and(rows[:, :, None], columns[:, None])
