"""Video in and out, a frame at a time, through PyAV (the `video` extra)."""

from objdet.images import Frame
from objdet.video.containers import VIDEO_SUFFIXES, looks_like_video
from objdet.video.reading import read_frames
from objdet.video.writing import VideoWriter

__all__ = ["VIDEO_SUFFIXES", "Frame", "VideoWriter", "looks_like_video", "read_frames"]
