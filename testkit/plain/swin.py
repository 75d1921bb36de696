"""MMDetection's Swin Transformer, a window at a time."""

from itertools import product

import torch
from torch.nn import functional as F

from testkit.plain.mmdetection import activate


def swin(tensors, image, settings):
    patch, width = settings.get("patch_size", 4), settings["embed_dims"]
    eps = settings.get("norm_cfg", {}).get("eps", 1e-5)

    def norm(key, x, wanted=True):
        return tensors.layer_norm(f"backbone.{key}", x, eps) if wanted else x

    image = F.pad(image, (0, -image.shape[3] % patch, 0, -image.shape[2] % patch))
    x = tensors.conv("backbone.patch_embed.projection", image, width, patch, patch, padding=0)
    x, outputs = norm("patch_embed.norm", x[0].permute(1, 2, 0), settings["patch_norm"]), []
    for stage, (depth, heads) in enumerate(
        zip(settings["depths"], settings["num_heads"], strict=True)
    ):
        for block in range(depth):
            key = f"stages.{stage}.blocks.{block}"
            shift = settings["window_size"] // 2 * (block % 2)
            attention = f"backbone.{key}.attn.w_msa"
            x = x + _attend(tensors, attention, norm(f"{key}.norm1", x), heads, shift, settings)
            hidden, ffn = int(settings["mlp_ratio"] * width), f"backbone.{key}.ffn.layers"
            y = tensors.linear(f"{ffn}.0.0", norm(f"{key}.norm2", x), hidden)
            y = activate(y, settings.get("act_cfg", {"type": "GELU"}))
            x = x + tensors.linear(f"{ffn}.1", y, width)
        if stage in settings["out_indices"]:
            outputs.append(norm(f"norm{stage}", x).permute(2, 0, 1)[None])
        if stage < 3:
            x, width = F.pad(x, (0, 0, 0, x.shape[1] % 2, 0, len(x) % 2)), 2 * width
            x = torch.stack([x[row::2, column::2] for row in (0, 1) for column in (0, 1)], dim=3)
            key = f"stages.{stage}.downsample"
            x = norm(f"{key}.norm", x.flatten(2), settings["patch_norm"])
            x = tensors.linear(f"backbone.{key}.reduction", x, width, bias=False)
    return outputs


def _attend(tensors, key, x, heads, shift, settings):
    (height, width, channels), side = x.shape, settings["window_size"]
    x = F.pad(x, (0, 0, 0, -width % side, 0, -height % side)).roll((-shift, -shift), (0, 1))
    qkv = tensors.linear(f"{key}.qkv", x, 3 * channels, bias=settings["qkv_bias"])
    span = 2 * side - 1
    table = tensors.seeded(f"{key}.relative_position_bias_table", span**2, heads, std=1.0)
    cells = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    dy, dx = (cells[:, None] - cells + side - 1).unbind(2)
    tensors[f"{key}.relative_position_index"] = index = dy * span + dx
    scale = settings["qk_scale"] or (channels // heads) ** -0.5

    attended, sides = torch.zeros_like(x), torch.tensor(x.shape[:2])
    for top, left in product(range(0, len(x), side), range(0, x.shape[1], side)):
        window = slice(top, top + side), slice(left, left + side)
        q, k, v = qkv[window].reshape(side**2, 3, heads, -1).permute(1, 2, 0, 3)
        logits = q @ k.mT * scale + table[index].permute(2, 0, 1)
        if shift:
            places = cells + torch.tensor([top, left])
            bands = (places >= sides - side).int() + (places >= sides - shift).int()
            logits -= 100 * (bands[:, None] != bands).any(2)
        attended[window] = (logits.softmax(2) @ v).transpose(0, 1).reshape(side, side, channels)
    x = tensors.linear(f"{key}.proj", attended, channels)
    return x.roll((shift, shift), (0, 1))[:height, :width]
