"""A state dict that grows as a plain network runs."""

import torch
from torch.nn import functional as F

from testkit.reference.seeded import seeded_tensor


class Tensors(dict):
    """A new layer is seeded, and scaled so that its first output has the given `spread`.

    `shift` is the mean of BatchNorm's biases.
    """

    def __init__(self, shift=0.0):
        super().__init__()
        self.shift = shift

    def seeded(self, key, *shape, mean=0.0, std=0.1):
        if key not in self:
            self[key] = seeded_tensor(key, {"shape": shape, "mean": mean, "std": std})
        return self[key]

    def layer(self, key, apply, shape, outputs, bias=True, spread=1.0):
        if f"{key}.weight" not in self:
            weight = self.seeded(f"{key}.weight", *shape)
            weight *= spread / apply(weight, None).square().mean().sqrt().clamp(min=1e-3)
        return apply(self[f"{key}.weight"], self.seeded(f"{key}.bias", outputs) if bias else None)

    def conv(self, key, x, outputs, kernel, stride=1, groups=1, padding=None, **options):
        def apply(weight, bias):
            sides = kernel // 2 if padding is None else padding
            return F.conv2d(x, weight, bias, stride, sides, groups=groups)

        shape = outputs, x.shape[1] // groups, kernel, kernel
        return self.layer(key, apply, shape, outputs, **options)

    def deconv(self, key, x, outputs):
        shape = x.shape[1], outputs, 2, 2
        return self.layer(key, lambda *its: F.conv_transpose2d(x, *its, 2), shape, outputs)

    def linear(self, key, x, outputs, **options):
        shape = outputs, x.shape[-1]
        return self.layer(key, lambda *its: F.linear(x, *its), shape, outputs, **options)

    def affine(self, key, width):
        return self.seeded(f"{key}.weight", width, mean=1.0), self.seeded(f"{key}.bias", width)

    def batch_norm(self, key, x, eps=1e-5, statistics=None):
        """Its variances are small, so that a wrong epsilon shows."""
        width, statistics = x.shape[1], statistics or key
        mean = self.seeded(f"{statistics}.running_mean", width)
        variance = self.seeded(f"{statistics}.running_var", width, mean=0.01, std=0.001)
        weight = self.seeded(f"{key}.weight", width, mean=0.1, std=0.01)
        bias = self.seeded(f"{key}.bias", width, mean=self.shift)
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    def group_norm(self, key, x, groups, eps=1e-5):
        return F.group_norm(x, groups, *self.affine(key, x.shape[1]), eps)

    def layer_norm(self, key, x, eps=1e-5):
        """Over the last dimension."""
        return F.layer_norm(x, x.shape[-1:], *self.affine(key, x.shape[-1]), eps)

    def thin_out(self, keys, logits, count):
        """Lower the biases at `keys`, so that about `count` of their `logits` score above 0.3."""
        excess = torch.cat([x.flatten() for x in logits]).topk(count).values[-1] + 0.85
        for key in keys:
            self[key] -= excess
