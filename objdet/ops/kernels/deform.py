"""The sampling step of a deformable convolution, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


def deformed_patches(features: Tensor, offsets: Tensor, stride: int, groups: int) -> Tensor:
    features = features.contiguous(memory_format=torch.channels_last)
    offsets = offsets.contiguous(memory_format=torch.channels_last)
    batch, channels, height, width = features.shape
    fields, rows, columns = offsets.shape[1:]
    patches = features.new_empty(batch, rows * 3, columns * 3, channels)
    group_width = channels // groups
    across = triton.next_power_of_2(group_width)
    down, count = max(1, BLOCK // across), patches.numel() // group_width
    _deform[(triton.cdiv(count, down),)](
        features, offsets, patches, count, height, width, rows, columns,
        STRIDE=stride, GROUPS=groups, FIELDS=fields, GROUP_WIDTH=group_width,
        DOWN=down, ACROSS=across,
    )  # fmt: skip
    return patches.permute(0, 3, 1, 2)


@triton.jit
def _split(shift, base):
    """The pixel before a displaced position, and the fraction beyond it."""
    whole = tl.floor(shift)
    # Far outside any map either way, and safe to hold in an integer.
    pixel = base + tl.minimum(tl.maximum(whole, -1e6), 1e6).to(tl.int32)
    return pixel, shift - whole


@triton.jit(do_not_specialize=["count", "height", "width", "rows", "columns"])
def _deform(
    features, offsets, patches, count, height, width, rows, columns,
    STRIDE: tl.constexpr, GROUPS: tl.constexpr, FIELDS: tl.constexpr, GROUP_WIDTH: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    # Samples are numbered by image, row, tap row, column, tap column and group.
    samples = tl.program_id(0) * DOWN + tl.arange(0, DOWN)
    real = samples < count
    group = samples % GROUPS
    patch_x = samples // GROUPS % (columns * 3)
    patch_y = samples // GROUPS // (columns * 3) % (rows * 3)
    image = (samples // GROUPS // (columns * 3) // (rows * 3)).to(tl.int64)

    cell = offsets + ((image * rows + patch_y // 3) * columns + patch_x // 3) * FIELDS
    tap = group * 9 + patch_y % 3 * 3 + patch_x % 3
    dy = tl.load(cell + tap * 2, real, other=0).to(tl.float32)
    dx = tl.load(cell + tap * 2 + 1, real, other=0).to(tl.float32)
    top, down = _split(dy, patch_y // 3 * STRIDE + patch_y % 3 - 1)
    left, across = _split(dx, patch_x // 3 * STRIDE + patch_x % 3 - 1)

    channels = tl.arange(0, ACROSS)[None, :]
    total = tl.zeros([DOWN, ACROSS], tl.float32)
    for corner in tl.static_range(4):
        y = top + corner // 2
        x = left + corner % 2
        weight = (down if corner // 2 else 1 - down) * (across if corner % 2 else 1 - across)
        inside = real & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        starts = features + (((image * height + y) * width + x) * GROUPS + group) * GROUP_WIDTH
        present = inside[:, None] & (channels < GROUP_WIDTH)
        pixels = tl.load(starts[:, None] + channels, present, other=0)
        total += weight[:, None] * pixels.to(tl.float32)
    if FIELDS > 18 * GROUPS:
        gate = tl.load(cell + 18 * GROUPS + tap, real, other=0).to(tl.float32)
        total *= tl.sigmoid(gate)[:, None]
    places = samples.to(tl.int64)[:, None] * GROUP_WIDTH + channels
    tl.store(patches + places, total, real[:, None] & (channels < GROUP_WIDTH))
