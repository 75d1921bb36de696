"""RF-DETR's backbone: DINOv2 (Oquab et al., 2024), with most of its attention within windows."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet.models.transformers.rewrite import Config
from objdet.models.transformers.tensors import ACTIVATION_NAMES, Tensors, Weights
from objdet.nn.layers import nchw, nhwc
from objdet.nn.transformer import Attend


class _Block(nn.Module):
    def __init__(self, tensors: Tensors, config: Config, windowed: bool) -> None:
        super().__init__()
        self.attend, self.windowed = Attend(config["num_attention_heads"]), windowed
        attention, mlp = tensors / "attention", tensors / "mlp"
        self.norm1, self.norm2 = (tensors.norm(f"norm{n}", config["layer_norm_eps"]) for n in "12")
        self.query, self.key, self.value = (attention.weights(f"{n}_proj").linear() for n in "qkv")
        self.output = attention.weights("o_proj").scaled(tensors["layer_scale1.lambda1"]).linear()
        self.fc1 = mlp.weights("fc1").linear(ACTIVATION_NAMES[config["hidden_act"]])
        self.fc2 = mlp.weights("fc2").scaled(tensors["layer_scale2.lambda1"]).linear()

    def forward(self, x: Tensor, windows: int) -> Tensor:
        """`x` is [batch, tokens, width], window after window."""
        normed = self.norm1(x).to(self.query.bias.dtype)
        if self.windowed:
            normed = normed.view(-1, x.shape[1] // windows, x.shape[2])
        attended = self.attend(self.query(normed), self.key(normed), self.value(normed))
        x = x + self.output(attended).view(x.shape)
        output: Tensor = x + self.fc2(self.fc1(self.norm2(x)))
        return output


class Dinov2(nn.Module):
    """Gives the chosen blocks' outputs side by side, as an NHWC map of a cell for each patch."""

    positions: Tensor
    class_token: Tensor

    def __init__(self, tensors: Tensors, config: Config, side: int) -> None:
        super().__init__()
        self.patch, self.windows = config["patch_size"], config["num_windows"]
        self.cells, self.taps = side // self.patch, config["out_indices"]
        embeddings = tensors / "embeddings"
        weight, bias = embeddings.weights("patch_embeddings.projection")
        self.embed = Weights(nhwc(weight), bias).linear()
        positions = embeddings["position_embeddings"]
        self.register_buffer("class_token", embeddings["cls_token"] + positions[:, :1])
        self.register_buffer("positions", self._in_windows(self._resized(positions[:, 1:]), 1))
        self.blocks = nn.ModuleList(
            _Block(block, config, windowed=index not in self.taps)
            for index, block in enumerate(tensors.each("encoder.layer")[: max(self.taps)])
        )
        self.norm = tensors.norm("layernorm", config["layer_norm_eps"], precise=False)

    def _resized(self, positions: Tensor) -> Tensor:
        trained = math.isqrt(positions.shape[1])
        grid = nchw(positions.unflatten(1, (trained, trained)))
        return nhwc(F.interpolate(grid, (self.cells,) * 2, mode="bicubic", antialias=True))

    def _in_windows(self, maps: Tensor, patch: int) -> Tensor:
        """[batch * windows, patches, a patch's values] from NHWC."""
        count, span = self.windows, self.cells // self.windows
        parts = maps.reshape(-1, count, span, patch, count, span, patch * maps.shape[3])
        return parts.permute(0, 1, 4, 2, 5, 3, 6).reshape(-1, span * span, patch * parts.shape[6])

    def forward(self, images: Tensor) -> Tensor:
        batch, count, span = images.shape[0], self.windows, self.cells // self.windows
        used = self.cells * self.patch
        x = self.embed(self._in_windows(images[:, :used, :used], self.patch))
        x = x.view(batch, *self.positions.shape) + self.positions
        # Each window has its own copy of the class token.
        x = torch.cat([self.class_token.expand(batch, count**2, -1, -1), x], dim=2).flatten(1, 2)
        outputs = []
        for number, block in enumerate(self.blocks, start=1):
            x = block(x, count**2)
            if number in self.taps:
                outputs.append(self.norm(x))
        patches = torch.cat(outputs, dim=2).unflatten(1, (count**2, -1))[:, :, 1:]
        rows: Tensor = patches.reshape(batch * count, count, span, -1).transpose(1, 2)
        return rows.reshape(batch, self.cells, self.cells, -1)
