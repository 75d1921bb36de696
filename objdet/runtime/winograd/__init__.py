"""3 x 3 convolutions in a quarter of the multiplications, on the CPU.

Lavin and Gray, 2016, "Fast Algorithms for Convolutional Neural Networks". A map is cut into
overlapping tiles. Each is evaluated at a few points, as a polynomial; there, the convolution is a
1 x 1 one with a group for each point; and its results are interpolated back into pixels.

Evaluating and interpolating are weighted sums of whole pixels. So each is one embedding bag, which
also gathers the tiles and pads them, at nearly the speed of a copy.
"""

from objdet.runtime.winograd.layer import Winograd, speed_up

__all__ = ["Winograd", "speed_up"]
