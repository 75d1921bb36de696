"""What MMDetection's plain detectors share: its pre-processing, and its modules."""

import math

import torch
from torch.nn import functional as F

from objdet import read_image, specs
from objdet.ops.resize import resize

_ACTIVATIONS = {"SiLU": F.silu, "ReLU": F.relu, "HSwish": F.hardswish, "GELU": F.gelu}


def prepared(config, photo):
    """The network's input; and the photo's size, its resized one, and that after any Pad."""
    steps = {step["type"]: step for step in config["test_dataloader"]["dataset"]["pipeline"]}
    pixels = torch.tensor(read_image(photo))
    original, scale = pixels.shape[:2], steps["Resize"]["scale"]
    factor = min(max(scale) / max(original), min(scale) / min(original))
    resized = tuple(int(side * factor + 0.5) for side in original)
    pixels = resize(pixels, resized, specs.Preprocess(size=None, filter="opencv")).flip(2)

    pad = steps.get("Pad", {})
    sides = (max(resized),) * 2 if pad.get("pad_to_square") else resized
    sides = [_rounded_up(side, pad.get("size_divisor", 1)) for side in sides]
    sides = list(map(max, sides, pad.get("size", (0, 0))[::-1]))
    fill = pad.get("pad_val", 0)
    image = torch.zeros(*sides, 3) + torch.tensor(fill["img"] if isinstance(fill, dict) else fill)
    image[: resized[0], : resized[1]] = pixels

    settings = config["model"]["data_preprocessor"]
    image = image.flip(2) if settings["bgr_to_rgb"] else image
    image = (image - torch.tensor(settings["mean"])) / torch.tensor(settings["std"])
    below, right = (_rounded_up(n, settings.get("pad_size_divisor", 1)) - n for n in sides)
    return F.pad(image.permute(2, 0, 1), (0, right, 0, below))[None], original, resized, sides


def _rounded_up(side, multiple):
    return math.ceil(side / multiple) * multiple


def on_photo(boxes, original, resized):
    return boxes * torch.tensor([original[1] / resized[1], original[0] / resized[0]] * 2)


def activate(x, settings):
    if settings is None:
        return x
    if settings["type"] == "LeakyReLU":
        return F.leaky_relu(x, settings.get("negative_slope", 0.01))
    return _ACTIVATIONS[settings["type"]](x)


def norm_name(settings):
    return "gn" if settings["type"] == "GN" else "bn"


def normalise(tensors, key, x, settings):
    if settings["type"] == "GN":
        return tensors.group_norm(key, x, settings["num_groups"], settings.get("eps", 1e-5))
    return tensors.batch_norm(key, x, settings.get("eps", 1e-5))


def conv_module(tensors, key, x, norm, *shape, conv_key=None, **options):
    """Without its activation."""
    x = tensors.conv(f"{conv_key or key}.conv", x, *shape, bias=norm is None, **options)
    return x if norm is None else normalise(tensors, f"{key}.{norm_name(norm)}", x, norm)
