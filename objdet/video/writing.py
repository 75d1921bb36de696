"""Writing pictures as a video that plays like their source."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from objdet.errors import ObjdetError
from objdet.images import read_image
from objdet.images.pages import check_stride
from objdet.video.containers import file_url, frame_rate, open_video, pyav
from objdet.video.decoding import Decoder, display_matrix

_TIME_BASE = Fraction(1, 90_000)
_BT709 = 1


class VideoWriter:
    """Writes pictures as H.264, at the rate of every `stride`-th frame of the video `like`.

    The suffix of `path` chooses the container: .mp4, .mov or .mkv.
    """

    def __init__(
        self, path: str | os.PathLike[str], like: str | os.PathLike[str], stride: int = 1
    ) -> None:
        check_stride(stride)
        self._path = Path(path)
        with open_video(like) as source:
            self._rate = (frame_rate(source) / stride).limit_denominator(65535)
            self._frame_aspect, self._pixel_aspect = _upright_aspects(source)
        if self._path.exists() and self._path.samefile(like):
            raise ObjdetError(f"cannot write {path}: it is the video being read")
        self._converter = pyav().video.reformatter.VideoReformatter()
        self._stream: Any = None
        self._last_stamp = -1
        self._cleanup = ExitStack()

    def write(self, picture: Image.Image, time: float) -> None:
        """Add `picture`, to be shown `time` seconds into the video."""
        pixels = read_image(picture)
        if picture.width % 2 or picture.height % 2:  # Players need even sides.
            padding = ((0, picture.height % 2), (0, picture.width % 2), (0, 0))
            pixels = np.pad(pixels, padding, mode="edge")
        with self._writing():
            stream = self._stream or self._start(width=pixels.shape[1], height=pixels.shape[0])
            frame = self._converter.reformat(
                pyav().VideoFrame.from_ndarray(pixels, "rgb24"),
                stream.width,
                stream.height,
                "yuv420p",
                dst_colorspace="ITU709",
                dst_color_range="MPEG",
            )
            self._last_stamp = max(round(time / _TIME_BASE), self._last_stamp + 1)
            frame.pts, frame.time_base = self._last_stamp, _TIME_BASE
            self._encode(frame)

    def close(self) -> None:
        """Finish the file. If no picture was written, there is no file."""
        with self._writing():
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, width: int, height: int) -> Any:
        container = self._cleanup.enter_context(pyav().open(file_url(self._path), "w"))
        stream = container.add_stream("libx264", self._rate, {"preset": "veryfast", "crf": "20"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        codec = stream.codec_context
        codec.time_base = _TIME_BASE
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        shown_aspect = self._frame_aspect * self._pixel_aspect
        # The caller may have stretched the pictures already.
        is_stretched = abs(width / height - shown_aspect) < abs(width / height - self._frame_aspect)
        is_stretched &= math.isclose(width / height, shown_aspect, rel_tol=0.02)
        codec.sample_aspect_ratio = Fraction(1) if is_stretched else self._pixel_aspect
        container.start_encoding()
        self._stream = stream
        self._cleanup.callback(self._encode, None)
        return stream

    def _encode(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            # Without it the last frame would last no time, and players would drop it.
            packet.duration = round(1 / (self._rate * packet.time_base))
            self._stream.container.mux(packet)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (pyav().FFmpegError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ObjdetError(f"cannot write {self._path}: {cause}") from error


def _upright_aspects(stream: Any) -> tuple[Fraction, Fraction]:
    """Width over height of the upright frames, counted in pixels, and of one of their pixels."""
    pixel_aspect = stream.sample_aspect_ratio or Fraction(1)
    first = next(iter(Decoder(stream)), None) if pixel_aspect != 1 else None
    if first is None:
        return Fraction(1), Fraction(1)
    frame_aspect = Fraction(first.frame.width, first.frame.height)
    a, b, _, _ = display_matrix(first.frame)
    return (1 / frame_aspect, 1 / pixel_aspect) if abs(b) > abs(a) else (frame_aspect, pixel_aspect)
