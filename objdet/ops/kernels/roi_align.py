"""RoIAlign that picks each box's pyramid level inside the kernel: a loop over levels would sync."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from objdet.ops.roi_align import MAX_SAMPLES
from objdet.specs import Pooler


def roi_align(maps: Sequence[Tensor], boxes: Tensor, pooler: Pooler, finest_stride: int) -> Tensor:
    maps = tuple(level.contiguous() for level in maps[: pooler.levels])
    batch, per_image, _ = boxes.shape
    channels = maps[0].shape[-1]
    pooled = maps[0].new_empty(batch * per_image, pooler.size, pooler.size, channels)
    # As floats: Triton compiles anew for integers that are 1 or a multiple of 16.
    sizes = tuple((float(level.shape[1]), float(level.shape[2])) for level in maps)
    least_areas = tuple((pooler.finest_size * 2**level) ** 2 for level in range(len(maps)))
    _pool[len(pooled), pooler.size**2](
        maps, sizes, least_areas, boxes.contiguous(), pooled, per_image, 1 / finest_stride,
        LEVELS=len(maps), BINS=pooler.size, SAMPLES=pooler.sampling_ratio, ALIGNED=pooler.aligned,
        MAX_SAMPLES=MAX_SAMPLES, CHANNELS=channels, BLOCK=triton.next_power_of_2(channels),
        num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return pooled


@triton.jit
def _axis(
    low, high, scale, index,
    BINS: tl.constexpr, SAMPLES: tl.constexpr, ALIGNED: tl.constexpr, MAX_SAMPLES: tl.constexpr,
):  # fmt: skip
    """Along one axis: where bin `index` starts, its size, and how many samples it takes."""
    shift = 0.5 if ALIGNED else 0.0
    start = low * scale - shift
    length = (high * scale - shift) - start
    if not ALIGNED:
        length = tl.maximum(length, 1.0)
    size = tl.div_rn(length, tl.full([], BINS, tl.float32))
    samples = tl.full([], SAMPLES, tl.float32) if SAMPLES > 0 else tl.ceil(size)
    return start + index.to(tl.float32) * size, size, tl.minimum(samples, MAX_SAMPLES)


@triton.jit
def _taps(start, size, sample, samples, length):
    """One sample's two pixels and their weights."""
    position = start + tl.div_rn((sample + 0.5) * size, samples)
    share = tl.where((position >= -1) & (position <= length), 1 / samples, 0.0)
    position = tl.minimum(tl.maximum(position, 0.0), length - 1)
    low = tl.floor(position)
    high = tl.minimum(low + 1, length - 1)
    fraction = position - low
    return low.to(tl.int64), high.to(tl.int64), (1 - fraction) * share, fraction * share


@triton.jit(do_not_specialize=["per_image"])
def _pool(
    maps, sizes, least_areas, boxes, pooled, per_image, finest_scale,
    LEVELS: tl.constexpr, BINS: tl.constexpr, SAMPLES: tl.constexpr, ALIGNED: tl.constexpr,
    MAX_SAMPLES: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    box = tl.program_id(0).to(tl.int64)
    cell = tl.program_id(1)
    x1 = tl.load(boxes + box * 4)
    y1 = tl.load(boxes + box * 4 + 1)
    x2 = tl.load(boxes + box * 4 + 2)
    y2 = tl.load(boxes + box * 4 + 3)

    area = (x2 - x1) * (y2 - y1)
    features = maps[0]
    height = tl.cast(sizes[0][0], tl.float32)
    width = tl.cast(sizes[0][1], tl.float32)
    scale = tl.cast(finest_scale, tl.float32)
    for level in tl.static_range(1, LEVELS):
        if area >= least_areas[level]:
            features = maps[level]
            height = tl.cast(sizes[level][0], tl.float32)
            width = tl.cast(sizes[level][1], tl.float32)
            scale *= 0.5

    channels = tl.arange(0, BLOCK)
    real = channels < CHANNELS
    line = width.to(tl.int64) * CHANNELS
    pixels = features + (box // per_image) * height.to(tl.int64) * line + channels
    left, bin_width, across = _axis(x1, x2, scale, cell % BINS, BINS, SAMPLES, ALIGNED, MAX_SAMPLES)
    top, bin_height, down = _axis(y1, y2, scale, cell // BINS, BINS, SAMPLES, ALIGNED, MAX_SAMPLES)

    total = tl.zeros([BLOCK], tl.float32)
    row = tl.zeros([], tl.float32)
    while row < down:
        upper, lower, upper_weight, lower_weight = _taps(top, bin_height, row, down, height)
        column = tl.zeros([], tl.float32)
        while column < across:
            near, far, near_weight, far_weight = _taps(left, bin_width, column, across, width)
            for_near = pixels + near * CHANNELS
            for_far = pixels + far * CHANNELS
            total += upper_weight * near_weight * tl.load(for_near + upper * line, real, other=0)
            total += upper_weight * far_weight * tl.load(for_far + upper * line, real, other=0)
            total += lower_weight * near_weight * tl.load(for_near + lower * line, real, other=0)
            total += lower_weight * far_weight * tl.load(for_far + lower * line, real, other=0)
            column += 1
        row += 1
    tl.store(pooled + (box * BINS * BINS + cell) * CHANNELS + channels, total, real)
