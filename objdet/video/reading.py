"""A video's frames as the model sees them."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from objdet.errors import ImageError
from objdet.images import Frame, Pixels, read_image
from objdet.options import whole_number
from objdet.video.containers import check_is_file, open_video, pyav
from objdet.video.decoding import Decoder, display_matrix
from objdet.video.hdr import HLG, PQ, tone_map


def read_frames(
    path: str | os.PathLike[str],
    *,
    stride: int = 1,
    on_lost: Callable[[range], object] | None = None,
) -> Iterator[Frame]:
    """Every `stride`-th frame of a video file, upright, decoded as it is asked for.

    Frames lost to damage keep their indices, and each run of those goes to `on_lost`; without it,
    one warning counts them. A file that is cut short gives the frames that it has, then an error.
    """
    stride = whole_number("stride", stride)
    check_is_file(path)
    return _frames(path, stride, on_lost)


def _frames(
    path: str | os.PathLike[str], stride: int, on_lost: Callable[[range], object] | None
) -> Iterator[Frame]:
    losses: list[range] = []
    report = on_lost or losses.append
    index, matrix = 0, None
    with open_video(path) as stream:
        decoder, converter = Decoder(stream), pyav().video.reformatter.VideoReformatter()
        for frame, time, lost in decoder:
            if lost:
                report(range(index, index + lost))
                index += lost
            matrix = matrix or display_matrix(frame)
            if index % stride == 0:
                yield Frame(index, round(time, 6), _upright(_rgb(frame, converter), matrix))
            index += 1
    if matrix is None and not decoder.is_cut:
        raise ImageError(f"cannot read {path}: it is damaged, and no frame can be decoded")
    if decoder.lost_at_end and not decoder.is_cut:
        report(range(index, index + decoder.lost_at_end))
    if losses:
        count, first = sum(map(len, losses)), losses[0].start
        message = f"{path} is damaged: {count} of its frames could not be read, from frame {first}"
        warnings.warn(message, stacklevel=2)
    if decoder.is_cut:
        raise ImageError(f"cannot read {path}: the video is cut short, after {decoder.end:.1f} s")


def _rgb(frame: Any, converter: Any) -> Pixels:
    # Thermal and scientific cameras fill only a part of their 16 bits.
    if frame.format.name.startswith(("gray1", "gbrp16", "rgb48")):
        deep_format = "gray16le" if frame.format.name.startswith("gray") else "rgb48le"
        return read_image(converter.reformat(frame, format=deep_format).to_ndarray())
    pixels: Pixels = converter.reformat(frame, format="rgb24").to_ndarray()
    return tone_map(pixels, frame.color_trc) if frame.color_trc in (PQ, HLG) else pixels


def _upright(pixels: Pixels, matrix: tuple[int, int, int, int]) -> Pixels:
    a, b, c, d = matrix
    if abs(b) > abs(a):
        pixels, a, d = pixels.transpose(1, 0, 2), c, b
    return read_image(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
