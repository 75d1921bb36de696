"""A stream's frames, each with its place in the video, whatever damage lies between them."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from objdet.video.containers import frame_rate, is_bare, pyav

# These containers stamp packets in the order of decoding, which B-frames make differ from display.
_DECODE_ORDER_FORMATS = ("asf", "avi")
_DURATION_SLACK = 0.25  # Seconds by which a whole file may fall short of its header's duration.
_DECODER_DELAY = 48  # The most frames between a packet and its picture: reordering and threads.
_LONGEST_HOLE = 600  # Seconds. A longer jump in the timestamps is a join of two recordings.
_MATROSKA_OVERHEAD = 128  # Bytes between two blocks, at most, in a whole file.


class Decoded(NamedTuple):
    """`time` is in seconds from the start. `lost_before` frames are missing just before it."""

    frame: Any
    time: float
    lost_before: int


class Decoder:
    """Iterate once. Then `lost_at_end`, `is_cut` and `end` say how the video ended."""

    def __init__(self, stream: Any) -> None:
        stream.thread_type = "AUTO"
        self.lost_at_end, self.is_cut, self.end = 0, False, 0.0
        self._stream = stream
        self._interval = 1 / float(frame_rate(stream))
        self._format = stream.container.format.name
        self._is_bare = is_bare(stream)
        self._is_in_decode_order = self._is_bare or self._format in _DECODE_ORDER_FORMATS
        # The stamps of packets that have given no frame yet. Some never do, so it is bounded.
        self._awaited: deque[int] = deque(maxlen=4096)
        self._last_stamp = -math.inf
        self._time = -self._interval
        self._start: float | None = None
        self._refused = 0  # Packets that the decoder refused since its last frame.
        self._has_failed = False
        self._frames_in_doubt = 0  # Counts down from where the container itself was damaged.

    def __iter__(self) -> Iterator[Decoded]:
        last = None
        for packet in self._packets():
            # One packet behind, since the last one of a cut file would be half a picture.
            if last is not None:
                yield from self._decode(last)
            last = packet
        is_whole = last is not None and not last.is_corrupt
        if is_whole:
            yield from self._decode(last)
        yield from self._decode(None)
        unanswered = sum(stamp > self._last_stamp for stamp in self._awaited)
        self.lost_at_end = max(self._refused, unanswered) if self._has_failed else 0
        # FFmpeg takes a cut for the end. A bare stream's duration is a guess from its bit rate.
        promised = 0 if self._is_bare else (self._stream.container.duration or 0) / pyav().time_base
        self.is_cut = not is_whole or self.end + _DURATION_SLACK + 2 * self._interval < promised

    def _packets(self) -> Iterator[Any]:
        read_to = math.inf
        for packet in self._stream.container.demux():
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                self.end = max(self.end, float((stamp + (packet.duration or 0)) * packet.time_base))
            # Matroska's reader skips to the next cluster with no sign but the bytes passed over.
            if self._format.startswith("matroska") and packet.pos is not None:
                if packet.pos > read_to + _MATROSKA_OVERHEAD:
                    self._frames_in_doubt = _DECODER_DELAY
                read_to = packet.pos + packet.size
            if packet.stream.index == self._stream.index and packet.size:
                yield packet

    def _decode(self, packet: Any) -> Iterator[Decoded]:
        if packet is not None:
            stamp = packet.dts if self._is_in_decode_order else packet.pts
            if stamp is not None and not (packet.is_discard or self._is_bare):
                self._awaited.append(stamp)
            if packet.is_corrupt:
                self._frames_in_doubt = _DECODER_DELAY
        try:
            frames = self._stream.decode(packet)
        except pyav().FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            frames, self._has_failed = [], True
            self._refused += 1
        for frame in frames:
            yield self._place(frame)

    def _place(self, frame: Any) -> Decoded:
        stamp, missed = self._claim_stamp(frame)
        if stamp is None:
            lost = self._refused if self._is_bare else 0
            self._time += (lost + 1) * self._interval
        else:
            lost = self._advance_to(stamp, missed, is_interlaced=frame.interlaced_frame)
        self._refused = 0
        self._frames_in_doubt = max(0, self._frames_in_doubt - 1)
        return Decoded(frame, self._time, lost)

    def _claim_stamp(self, frame: Any) -> tuple[int | None, list[int]]:
        """The frame's stamp, and those of the packets before it that gave no frame."""
        if self._is_in_decode_order:
            # Frames come out in the order of display, so they take the stamps in turn.
            count = min(self._refused + 1, len(self._awaited))
            stamps = [self._awaited.popleft() for _ in range(count)]
            return (stamps.pop() if stamps else None), stamps
        if frame.pts is None:
            return None, []
        passed = [stamp for stamp in self._awaited if self._last_stamp < stamp <= frame.pts]
        for stamp in passed:
            self._awaited.remove(stamp)
        # In a whole file too, some packets give no frame: hidden references, for one.
        return frame.pts, [stamp for stamp in passed if stamp != frame.pts and self._has_failed]

    def _advance_to(self, stamp: int, missed: list[int], *, is_interlaced: bool) -> int:
        """Move the clock to `stamp`, and count the frames that were lost on the way."""
        time_base = self._stream.time_base
        seconds = float(stamp * time_base)
        if self._start is None:
            self._start = float(min([stamp, *missed]) * time_base)
        if seconds - self._start <= self._time:  # In joined recordings, timestamps start again.
            self._start = seconds - self._time - self._interval
        step = seconds - self._start - self._time
        self._time, self._last_stamp = seconds - self._start, stamp
        # A pause is no loss in a video of variable rate, so it counts only next to damage.
        would_fit = max(0, round(step / self._interval) - 1)
        if self._frames_in_doubt and step < _LONGEST_HOLE:
            return would_fit
        # Each field of an interlaced frame may be a packet.
        return min(len(missed), would_fit) if is_interlaced else len(missed)
