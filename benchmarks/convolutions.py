"""Winograd's convolution beside oneDNN's direct one on this CPU, and which of them objdet takes.

python -m benchmarks.convolutions [--precision bf16]
"""

import argparse
import timeit
from functools import partial

import torch

from objdet.nn.layers import Conv, nchw
from objdet.runtime import onednn, winograd
from objdet.runtime.target import DTYPES

CHANNELS = [64, 128, 256, 512]
SIDES = [14, 20, 35, 69, 138]


def speed_up(channels, side, dtype):
    layer = Conv(channels, channels, 3, "relu")
    layer.weight, layer.bias = torch.randn(layer.weight.shape), torch.randn(channels)
    direct = layer.fused = onednn.fuse(layer, dtype)
    layer.bias, x = layer.bias.to(dtype), nchw(torch.randn(1, side, side, channels)).to(dtype)
    winograd.speed_up([layer])
    is_taken = layer.fused is not direct and layer.fused.pays_on(x.shape)
    forced = winograd.Winograd(direct)
    forced.pays_on = lambda shape: True
    before, after = (
        min(timeit.repeat(partial(way, x, None), number=1, repeat=5)) for way in (direct, forced)
    )
    return f"{before / after:.1f}x" if is_taken else f"({before / after:.1f}x)"


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    dtype = DTYPES[parser.parse_args().precision]
    print("Speed-ups by the map's side. Those in brackets are not taken.\n")
    print("| Channels |", " | ".join(map(str, SIDES)), "|\n|--:|" + "--:|" * len(SIDES))
    for channels in CHANNELS:
        print(f"| {channels} |", " | ".join(speed_up(channels, n, dtype) for n in SIDES), "|")


if __name__ == "__main__":
    main()
