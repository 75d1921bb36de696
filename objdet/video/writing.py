"""Writing pictures as a video, at a given rate, or like their source."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np

from objdet.errors import ObjdetError
from objdet.images import ImageSource, read_image
from objdet.options import whole_number
from objdet.video.containers import file_url, frame_rate, open_video, pyav
from objdet.video.decoding import Decoder, display_matrix

_TIME_BASE = Fraction(1, 90_000)  # MPEG's clock, in which the usual frame rates are whole ticks.
_BT709 = 1  # Its number in ITU-T H.273.
_MAX_RATE_DENOMINATOR = 65_535  # FFmpeg holds a rate as two small integers.
_SLOWEST_FPS, _FASTEST_FPS = 0.001, 1000  # Matroska counts time in milliseconds.
# Quick enough to keep up with a model, and fine enough to keep thin lines and small text sharp.
_X264_OPTIONS = {"preset": "veryfast", "crf": "20"}


class VideoWriter:
    """Writes pictures as H.264, at `fps` frames a second or at the rate of the video `like`.

    With `stride`, the pictures stand for every `stride`-th frame at that rate. The suffix of `path`
    chooses the container: .mp4, .mov or .mkv.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        like: str | os.PathLike[str] | None = None,
        stride: int = 1,
        *,
        fps: float | Fraction | None = None,
    ) -> None:
        stride = whole_number("stride", stride)
        self._path = Path(path)
        if (like is None) == (fps is None):
            raise ObjdetError("VideoWriter needs either fps= or like=, another video")
        if like is None:
            rate = _checked_rate(fps)
            self._frame_aspect = self._pixel_aspect = Fraction(1)
        else:
            with open_video(like) as source:
                rate = frame_rate(source)
                self._frame_aspect, self._pixel_aspect = _upright_aspects(source)
            if self._path.exists() and self._path.samefile(like):
                raise ObjdetError(f"cannot write {path}: it is the video being read")
        self._rate = (rate / stride).limit_denominator(_MAX_RATE_DENOMINATOR)
        self._next_time = 0.0
        self._converter = pyav().video.reformatter.VideoReformatter()
        self._stream: Any = None
        self._last_stamp = -1
        self._cleanup = ExitStack()

    def write(self, picture: ImageSource, time: float | None = None) -> None:
        """Add any image, to be shown `time` seconds into the video, or else as the next frame."""
        pixels = read_image(picture)
        time = self._next_time if time is None else time
        self._next_time = time + float(1 / self._rate)
        height, width = pixels.shape[:2]
        if width % 2 or height % 2:  # Players need even sides.
            padding = ((0, height % 2), (0, width % 2), (0, 0))
            pixels = np.pad(pixels, padding, mode="edge")
        with self._writing():
            stream = self._stream or self._start(width=pixels.shape[1], height=pixels.shape[0])
            frame = self._converter.reformat(
                pyav().VideoFrame.from_ndarray(pixels, "rgb24"),
                stream.codec_context.width,
                stream.codec_context.height,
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
        stream = container.add_stream("libx264", self._rate, dict(_X264_OPTIONS))
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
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


def _checked_rate(fps: object) -> Fraction:
    if isinstance(fps, Real) and _SLOWEST_FPS <= float(fps) <= _FASTEST_FPS:
        return Fraction(float(fps))
    raise ObjdetError(f"fps must be a number from {_SLOWEST_FPS} to {_FASTEST_FPS}, not {fps!r}")


def _upright_aspects(stream: Any) -> tuple[Fraction, Fraction]:
    """Width over height of the upright frames, counted in pixels, and of one of their pixels."""
    pixel_aspect = stream.sample_aspect_ratio or Fraction(1)
    first = next(iter(Decoder(stream)), None) if pixel_aspect != 1 else None
    if first is None:
        return Fraction(1), Fraction(1)
    frame_aspect = Fraction(first.frame.width, first.frame.height)
    a, b, _, _ = display_matrix(first.frame)
    return (1 / frame_aspect, 1 / pixel_aspect) if abs(b) > abs(a) else (frame_aspect, pixel_aspect)
