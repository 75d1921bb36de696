"""Resizing exactly as each origin does. Images are [height, width, 3] tensors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from objdet.ops.taps import two_taps
from objdet.specs import Fit, Letterbox, Preprocess, Stretch, Within

Size = tuple[int, int]


class Placement(NamedTuple):
    """Where a `photo` lies in the network's input, the `canvas`: resized to `size`, at `corner`.

    Each is vertical first: height and width, or top and left.
    """

    photo: Size
    size: Size
    canvas: Size
    corner: Size = (0, 0)


def place(spec: Preprocess, height: int, width: int, validation: bool = False) -> Placement:
    if not isinstance(spec.size, Letterbox):
        size = resized_size(spec, height, width)
        return Placement((height, width), size, padded_size(spec, size))
    step = spec.pad_to
    box = [side + -side % step for side in (spec.size.height, spec.size.width)]
    scale = min(box[0] / height, box[1] / width)

    def along(side: int, most: int) -> tuple[int, int, int]:
        size = max(1, min(math.ceil(side * scale), most) if validation else round(side * scale))
        canvas = step * math.ceil(size / step + (0.5 if validation else 0))
        return size, canvas, (canvas - size) // 2

    size, canvas, corner = zip(along(height, box[0]), along(width, box[1]), strict=True)
    return Placement((height, width), size, canvas, corner)


def resized_size(spec: Preprocess, height: int, width: int) -> Size:
    """Height and width after resizing, before padding."""
    if spec.size is None:
        return height, width
    if isinstance(spec.size, Stretch):
        return spec.size.height, spec.size.width
    if isinstance(spec.size, Letterbox):
        return place(spec, height, width).size
    if isinstance(spec.size, Within):
        scale = min(spec.size.height / height, spec.size.width / width)
        return max(1, int(height * scale)), max(1, int(width * scale))
    step, sides = spec.size.multiple, _fit(spec.size, *sorted((height, width)))
    short, long = (max(step, side - side % step) for side in sides)
    return (short, long) if height < width else (long, short)


def _fit(fit: Fit, short: int, long: int) -> Size:
    # The order of operations matters: 2:1 photos land on exactly half a pixel.
    scale = min(fit.shorter / short, fit.longer / long)
    if fit.rounding == "nearest":
        return int(short * scale + 0.5), int(long * scale + 0.5)
    if fit.rounding == "floor":
        return math.floor(short * scale), math.floor(long * scale)
    if fit.rounding == "two_step":
        stretched = fit.shorter / short * long
        shrink = min(1.0, fit.longer / stretched)
        return int(fit.shorter * shrink + 0.5), int(stretched * shrink + 0.5)
    exact = fit.longer * short / long if long / short * fit.shorter > fit.longer else fit.shorter
    return (short, long) if round(exact) == short else (round(exact), int(exact * long / short))


def bordered_size(spec: Preprocess, size: Size) -> Size:
    """What the network takes for the image's size. It may be symbolic, for an export."""
    if (border := spec.border) is None:
        return size
    larger: Callable[..., Any] = torch.sym_max
    sides = list(map(larger, size, (border.height, border.width)))
    if border.square:
        sides = [larger(*sides)] * 2
    height, width = ((side + border.multiple - 1) // border.multiple for side in sides)
    return height * border.multiple, width * border.multiple


def with_border(image: Tensor, spec: Preprocess) -> Tensor:
    """A resized RGB image with its border, in a form that can be exported."""
    if spec.border is None:
        return image
    height, width, _ = image.shape
    rows, columns = bordered_size(spec, (height, width))
    margins = 0, columns - width, 0, rows - height
    planes = zip(image.unbind(2), spec.border.fill, strict=True)
    return torch.stack([F.pad(plane, margins, value=fill) for plane, fill in planes], dim=2)


def padded_size(spec: Preprocess, size: Size) -> Size:
    height, width = map(max, bordered_size(spec, size), spec.canvas)
    return height + -height % spec.pad_to, width + -width % spec.pad_to


def resize(image: Tensor, size: Size, spec: Preprocess) -> Tensor:
    """Resize a `uint8` image on the host. Only the `float` filter returns floats."""
    if image.shape[:2] == size:
        return image
    if spec.filter in ("float", "opencv"):
        return _two_taps(image, size, integers=spec.filter == "opencv")
    if spec.filter == "pillow":
        resized = Image.fromarray(image.numpy()).resize(size[::-1], Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized))
    mode = "bicubic" if spec.filter == "bicubic" else "bilinear"
    planes = image[None].permute(0, 3, 1, 2)
    return F.interpolate(planes, size, mode=mode, antialias=mode == "bilinear")[0].permute(1, 2, 0)


def _two_taps(image: Tensor, size: Size, integers: bool) -> Tensor:
    """Bilinear without antialiasing. It reads only the pixels that count, however large the image.

    With `integers`, in OpenCV's 11-bit fixed point.
    """
    height, width = size
    row_taps = two_taps(image.shape[0], height, hold_edges=False, fixed_point=integers)
    column_taps = two_taps(image.shape[1], width, hold_edges=True, fixed_point=integers)
    (upper, lower), down, columns, across = map(torch.from_numpy, (*row_taps, *column_taps))
    lines = image.flatten(1)
    if len(lines) > 2 * height:
        lines = lines.index_select(0, torch.cat([upper, lower]))
        upper, lower = torch.arange(2 * height, device=image.device).view(2, height)
    columns = (columns[..., None] * 3 + torch.arange(3, device=image.device)).flatten(1)
    left, right = (lines.gather(1, side.expand(len(lines), -1)) for side in columns)
    across, down = across[..., None].expand(-1, -1, 3).flatten(1), down[..., None]

    if not integers:
        lines = left.float().lerp_(right.float(), across[1])
        lines = lines.index_select(0, upper).lerp_(lines.index_select(0, lower), down[1])
        return lines.view(height, width, 3)
    across, down = across.int(), down.int()
    lines = left.int().mul_(across[0]).add_(right.int().mul_(across[1])).bitwise_right_shift_(4)
    first, second = (
        lines.index_select(0, rows).mul_(weights).bitwise_right_shift_(16)
        for rows, weights in ((upper, down[0]), (lower, down[1]))
    )
    return first.add_(second).add_(2).bitwise_right_shift_(2).byte().view(height, width, 3)


class Normaliser(torch.nn.Module):
    """Puts a resized image in the network's channel order and scale.

    `statistics` has a row each for the mean, the deviation and the value around the image.
    """

    statistics: Tensor

    def __init__(self, spec: Preprocess) -> None:
        super().__init__()
        self.spec, self.flip = spec, spec.channels == "bgr"
        self.keeps_values = spec.mean == (0, 0, 0) and spec.std == (1, 1, 1)
        mean, std = torch.tensor([spec.mean, spec.std], dtype=torch.float32, device="cpu")
        padding = (spec.size.fill - mean) / std if isinstance(spec.size, Letterbox) else 0 * mean
        if spec.border is not None:
            padding = (mean.new_tensor(spec.border.fill[:: -1 if self.flip else 1]) - mean) / std
        self.register_buffer("statistics", torch.stack([mean, std, padding]))

    def forward(self, image: Tensor, out: Tensor | None = None) -> Tensor:
        # Whole rows vectorise, where triples would not.
        lines = (image.flip(-1) if self.flip else image).flatten(1)
        lines = lines.float() if out is None else out.flatten(1).copy_(lines)
        if not self.keeps_values:
            mean, std = self.statistics[:2].repeat(1, image.shape[1])
            lines = lines.sub_(mean).div_(std)
        return lines.view_as(image)

    def pad(self, canvas: Tensor, placement: Placement) -> Tensor:
        """Fill a [height, width, 3] canvas around the image's place, and return that place."""
        (top, left), (height, width) = placement.corner, placement.size
        beside = canvas[top : top + height]
        for part in (
            canvas[:top],
            canvas[top + height :],
            beside[:, :left],
            beside[:, left + width :],
        ):
            if part.numel():
                part.flatten(1).copy_(self.statistics[2].repeat(part.shape[1]))
        self.clear_beyond_border(canvas, placement)
        return beside[:, left : left + width]

    def clear_beyond_border(self, canvas: Tensor, placement: Placement) -> None:
        """Where an image has both a border and padding, the padding is zeros."""
        if self.spec.border is not None:
            rows, columns = bordered_size(self.spec, placement.size)
            for part in (canvas[rows:], canvas[:, columns:]):
                if part.numel():
                    part.zero_()
