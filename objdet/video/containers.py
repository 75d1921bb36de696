"""Which files are video, and opening one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from objdet.errors import ImageError, import_extra

VIDEO_SUFFIXES = frozenset({
    ".264", ".265", ".3g2", ".3gp", ".asf", ".avi", ".dav", ".divx", ".dv", ".f4v", ".flv", ".h264",
    ".h265", ".hevc", ".ivf", ".lrv", ".m1v", ".m2t", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg",
    ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".nut", ".ogv", ".qt", ".rm", ".rmvb",
    ".ts", ".vob", ".webm", ".wmv", ".wtv", ".y4m",
})  # fmt: skip

_TYPESCRIPT_SUFFIXES = (".mts", ".ts")
_UNKNOWN_RATE = Fraction(25)  # FFmpeg's own assumption.


def looks_like_video(path: str | os.PathLike[str]) -> bool:
    """Whether a file met in a folder is a video, by its suffix. TypeScript shares two of them."""
    file = Path(path)
    if file.suffix.lower() not in _TYPESCRIPT_SUFFIXES:
        return file.suffix.lower() in VIDEO_SUFFIXES
    try:
        if not file.is_file():
            return False
        with file.open("rb") as opened:
            return b"\0" in opened.read(1024)
    except OSError:
        return False


def check_is_file(path: str | os.PathLike[str]) -> None:
    """FFmpeg would wait for ever on a pipe that nobody writes to."""
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib's raises in a closed folder)
        exists = os.path.exists(path)  # noqa: PTH110
        cause = "it is a pipe, a device or a folder, not a file" if exists else "no such file"
        raise ImageError(f"cannot read {path}: {cause}")


@contextmanager
def open_video(path: str | os.PathLike[str]) -> Iterator[Any]:
    """The file's main video stream; FFmpeg's errors inside the block become ours."""
    check_is_file(path)
    try:
        with pyav().open(file_url(path)) as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise ImageError(f"cannot read {path}: it holds no video that FFmpeg can decode")
            yield stream
    except MemoryError as error:
        raise ImageError(f"cannot read {path}: its frames are too large for memory") from error
    except pyav().FFmpegError as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged or not a video"
        raise ImageError(f"cannot read {path}: {cause}") from error


def file_url(path: str | os.PathLike[str]) -> str:
    """FFmpeg reads "name:" as a protocol; under file: it opens local files and nothing else."""
    return f"file:{os.fspath(path)}"


def is_bare(stream: Any) -> bool:
    """Whether the file is a codec's stream with no container, and so no timestamps or length."""
    return bool(stream.container.format.flags & pyav().format.Flags.no_timestamps.value)


def frame_rate(stream: Any) -> Fraction:
    # A bare stream's average is only FFmpeg's assumption; the codec may know better.
    stated = stream.codec_context.framerate if is_bare(stream) else None
    return Fraction(stated or stream.average_rate or stream.guessed_rate or _UNKNOWN_RATE)


def pyav() -> Any:
    return import_extra("av", "video", "video")
