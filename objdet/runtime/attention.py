"""Attention on the CPU as two oneDNN products, with no pass for a softmax between them.

Far below zero, a sigmoid equals the exponential, and oneDNN applies one to each sum before it
rounds and stores it. So the first product gives the softmax's numerators, all scaled alike, and
the second's results are divided by their totals.
"""

import math

import torch
from torch import Tensor, nn

from objdet.nn.transformer import Attend
from objdet.runtime import onednn

# A query's mean logit is moved here. Numbers end near exp(-87), so little lies lower.
_MEAN_LOGIT = -70.0
# Made at once. More would leave the cache.
_MAX_LOGITS = 8_000_000
# Fewer queries do not repay packing the keys and values as weights.
_FEWEST_QUERIES = 128


def speed_up(network: nn.Module, dtype: torch.dtype) -> None:
    # PyTorch's own kernel is as fast in fp32 on AVX2. Of bf16's instructions, it uses only AMX.
    if dtype == torch.bfloat16 and onednn.supports(dtype) and not onednn.has_amx():
        for module in network.modules():
            if isinstance(module, Attend):
                module.fused = attend


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor | None:
    """Each is [batch, tokens, heads, width]. None if the logits spread too far for this method."""
    _, count, heads, width = queries.shape
    if count < _FEWEST_QUERIES:
        return None
    # The softmax does not see a shift of all keys, and this one makes the mean logit zero.
    keys = (keys - keys.mean(1, keepdim=True)).mul_(width**-0.5)
    attended = torch.empty_like(queries, memory_format=torch.contiguous_format)
    # Small items, such as windows, go together, each with groups of its own.
    items = max(1, _MAX_LOGITS // (count * heads * keys.shape[1]))
    runs = zip(*(part.split(items) for part in (queries, keys, values, attended)), strict=True)
    return attended if all(_attend_into(*run) for run in runs) else None


def _attend_into(queries: Tensor, keys: Tensor, values: Tensor, attended: Tensor) -> bool:
    by_token = keys.transpose(1, 2).contiguous().flatten(0, 1)
    by_channel = values.permute(0, 2, 3, 1).contiguous().flatten(0, 1)
    bias = queries.new_full((by_token.shape[:2].numel(),), _MEAN_LOGIT)
    pieces = math.ceil(queries.shape[1] * len(bias) / _MAX_LOGITS)
    for rows, output in zip(
        *(part.transpose(0, 1).chunk(pieces) for part in (queries, attended)), strict=True
    ):
        shares = onednn.grouped_product(rows.flatten(1), by_token, bias, "sigmoid")
        totals = shares.view(*rows.shape[:3], -1).sum(3, keepdim=True)
        # A sigmoid falls short of the exponential by its own value, as a share.
        if not totals.max() < torch.finfo(totals.dtype).eps / 2:
            return False
        sums = onednn.grouped_product(shares, by_channel, None)
        torch.div(sums.view(output.shape), totals, out=output)
    return True
