"""Video in and out, a frame at a time, through PyAV (the `video` extra)."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from objdet.errors import ImageError, ObjdetError, import_extra
from objdet.images import Frame, Pixels, read_image

__all__ = ["VIDEO_SUFFIXES", "Frame", "VideoWriter", "read_frames"]

VIDEO_SUFFIXES = frozenset({
    ".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts",
    ".ogv", ".webm", ".wmv",
})  # fmt: skip

_UNKNOWN_RATE = Fraction(25)  # FFmpeg's own assumption.
_TIME_BASE = Fraction(1, 90_000)
_BT709 = 1
_DURATION_SLACK = 0.25  # Seconds by which a whole file may fall short of its header's duration.


def read_frames(path: str | os.PathLike[str], *, stride: int = 1) -> Iterator[Frame]:
    """Every `stride`-th frame of a video file, upright, decoded as it is asked for.

    A file that is cut short gives the frames that it has, then an error.
    """
    _check_stride(stride)
    if not Path(path).is_file():
        raise ImageError(f"cannot read {path}: no such file")
    return _frames(path, stride)


def _frames(path: str | os.PathLike[str], stride: int) -> Iterator[Frame]:
    with _open_video(path) as stream:
        stream.thread_type = "AUTO"
        converter = _av().video.reformatter.VideoReformatter()
        interval = 1 / float(_rate(stream))
        start, time = 0.0, -interval
        for index, frame in enumerate(_decode(stream, path)):
            if index == 0:
                start, matrix = frame.time or 0.0, _display_matrix(frame)
            # Some files have no timestamps, and in joined recordings they start again.
            if frame.time is not None and frame.time - start <= time:
                start = frame.time - time - interval
            time = time + interval if frame.time is None else frame.time - start
            if index % stride == 0:
                pixels = converter.reformat(frame, format="rgb24").to_ndarray()
                yield Frame(index, round(time, 6), _upright(pixels, matrix))


def _decode(stream: Any, path: str | os.PathLike[str]) -> Iterator[Any]:
    """The stream's frames. FFmpeg takes a cut for the end, so the end is checked."""
    container, end, last = stream.container, 0.0, None
    for packet in container.demux():
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index and packet.size:
            # One packet behind, since the last one of a cut file would be half a picture.
            if last is not None:
                yield from stream.decode(last)
            last = packet
    is_whole = last is not None and not last.is_corrupt
    if is_whole:
        yield from stream.decode(last)
    for frame in stream.decode(None):
        frame.time_base = stream.time_base
        yield frame
    promised = (container.duration or 0) / _av().time_base
    if not is_whole or end + _DURATION_SLACK + 2 / _rate(stream) < promised:
        raise ImageError(f"cannot read {path}: the video is cut short, after {end:.1f} s")


def _display_matrix(frame: Any) -> tuple[int, int, int, int]:
    """(a, b, c, d), where a stored pixel (x, y) is shown at (ax + cy, bx + dy)."""
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(data, np.int32)[:5].tolist()
    return a, b, c, d


def _upright(pixels: Pixels, matrix: tuple[int, int, int, int]) -> Pixels:
    a, b, c, d = matrix
    if abs(b) > abs(a):
        pixels, a, d = pixels.transpose(1, 0, 2), c, b
    return read_image(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


class VideoWriter:
    """Writes pictures as H.264, at the rate of every `stride`-th frame of the video `like`.

    The suffix of `path` chooses the container: .mp4, .mov or .mkv.
    """

    def __init__(
        self, path: str | os.PathLike[str], like: str | os.PathLike[str], stride: int = 1
    ) -> None:
        _check_stride(stride)
        self._path = Path(path)
        with _open_video(like) as source:
            self._rate = (_rate(source) / stride).limit_denominator(65535)
            self._source_size = (source.width, source.height)
            self._pixel_aspect = source.sample_aspect_ratio or Fraction(1)
        if self._path.exists() and self._path.samefile(like):
            raise ObjdetError(f"cannot write {path}: it is the video being read")
        self._converter = _av().video.reformatter.VideoReformatter()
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
                _av().VideoFrame.from_ndarray(pixels, "rgb24"),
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
        container = self._cleanup.enter_context(_av().open(_file_url(self._path), "w"))
        stream = container.add_stream("libx264", self._rate, {"preset": "veryfast", "crf": "20"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        codec = stream.codec_context
        codec.time_base = _TIME_BASE
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        is_turned = (height, width) == self._source_size and height != width
        codec.sample_aspect_ratio = 1 / self._pixel_aspect if is_turned else self._pixel_aspect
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
        except (_av().FFmpegError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ObjdetError(f"cannot write {self._path}: {cause}") from error


@contextmanager
def _open_video(path: str | os.PathLike[str]) -> Iterator[Any]:
    """The file's main video stream; FFmpeg's errors inside the block become ours."""
    try:
        with _av().open(_file_url(path), metadata_errors="replace") as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise ImageError(f"cannot read {path}: it holds no video that FFmpeg can decode")
            yield stream
    except _av().FFmpegError as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged or not a video"
        raise ImageError(f"cannot read {path}: {cause}") from error


def _file_url(path: str | os.PathLike[str]) -> str:
    """FFmpeg reads "name:" as a protocol; under file: it opens local files and nothing else."""
    return f"file:{os.fspath(path)}"


def _rate(stream: Any) -> Fraction:
    return Fraction(stream.average_rate or stream.guessed_rate or _UNKNOWN_RATE)


def _check_stride(stride: object) -> None:
    if not isinstance(stride, Integral) or int(stride) < 1:
        raise ObjdetError(f"stride must be a whole number from 1 up, not {stride!r}")


def _av() -> Any:
    return import_extra("av", "video", "video")
