"""A stream's frames, each with its place in the video, whatever damage lies between them."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from objdet.video.containers import frame_rate, is_bare, pyav

# These containers stamp packets in the order of decoding, which B-frames make differ from display.
_DECODE_ORDER_FORMATS = ("asf", "avi")
_DURATION_SLACK = 0.25  # Seconds by which a whole file may fall short of its header's duration.
_DECODER_DELAY = 48  # The most frames between a packet and its picture: reordering and threads.
_LONGEST_HOLE = 600  # Seconds. A longer jump in the timestamps is a join of two recordings.
# These containers' readers skip damage with no sign but the bytes passed over.
_SKIPPING_FORMATS = ("avi", "flv", "matroska,webm")
_PACKET_OVERHEAD = 128  # More bytes than lie between two of their packets in a whole file.
_STEADY_FRAMES = 10  # So many in a row at the stated rate show that the rate is fixed.
_BEAT_SLACK = 0.01  # The share of an interval by which rounding moves a timestamp.


class Decoded(NamedTuple):
    """`time` is in seconds from the start. `lost_before` frames are missing just before it."""

    frame: Any
    time: float
    lost_before: int


class Decoder:
    """Iterate once. Then `lost_at_end`, `is_cut` and `end` say how the video ended."""

    def __init__(self, stream: Any) -> None:
        stream.codec_context.thread_type = "AUTO"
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
        self._steady_frames = 0  # How many in a row have come at the stated rate.
        self._holes: deque[range] = deque(maxlen=8)  # The stamps within runs of lost frames.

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
        read_to, skipped = math.inf, 0
        has_skipped = False
        for packet in self._stream.container.demux():
            if self._format in _SKIPPING_FORMATS and packet.pos is not None:
                has_skipped |= packet.pos > read_to + _PACKET_OVERHEAD
                read_to = packet.pos + packet.size
            is_picture = packet.stream.index == self._stream.index and packet.size > 0
            if is_picture and has_skipped:
                self._frames_in_doubt, has_skipped = _DECODER_DELAY, False
                skipped = self._skipped_in_avi(packet) if self._format == "avi" else 0
            if is_picture and skipped:
                packet.pts = packet.dts = packet.dts + skipped
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                self.end = max(self.end, float((stamp + (packet.duration or 0)) * packet.time_base))
            if is_picture:
                yield packet

    def _skipped_in_avi(self, packet: Any) -> int:
        """An AVI's packets are stamped by counting them, so only its index knows of any skipped."""
        entries = self._stream.index_entries
        after = bisect_left(entries, packet.pos, key=lambda entry: entry.pos)
        if not after or packet.pos - entries[after - 1].pos > _PACKET_OVERHEAD:
            return 0
        return max(0, int(entries[after - 1].timestamp - packet.dts))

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
            if not self._is_late(frame):
                yield self._place(frame)

    def _is_late(self, frame: Any) -> bool:
        """After damage a frame may come out of turn, when it has been counted as lost."""
        if self._is_in_decode_order or not self._frames_in_doubt or frame.pts is None:
            return False
        return any(frame.pts in hole for hole in self._holes)

    def _place(self, frame: Any) -> Decoded:
        if frame.is_corrupt:
            self._frames_in_doubt = _DECODER_DELAY
        stamp, missed = self._claim_stamp(frame)
        if stamp is None:
            lost = self._refused if self._is_bare else 0
            self._time += (lost + 1) * self._interval
        else:
            step = self._advance_to(stamp, first_stamp=min([stamp, *missed]))
            lost = self._count_lost(step, len(missed), is_interlaced=frame.interlaced_frame)
            if lost and self._last_stamp > -math.inf:
                self._holes.append(range(int(self._last_stamp) + 1, stamp))
            self._last_stamp = stamp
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

    def _advance_to(self, stamp: int, first_stamp: int) -> float:
        """Move the clock to `stamp`, and say by how many seconds."""
        seconds = float(stamp * self._stream.time_base)
        if self._start is None:
            self._start = float(first_stamp * self._stream.time_base)
        before, self._time = self._time, seconds - self._start
        if self._time < before - self._interval:  # In joined recordings, stamps start again.
            self._time = before + self._interval
            self._start = seconds - self._time
        elif self._time <= before:  # One wrong stamp must not shift all later frames.
            self._time = before + self._interval / 2
        return self._time - before

    def _count_lost(self, step: float, missed: int, *, is_interlaced: bool) -> int:
        """The frames lost in `step` seconds, in which `missed` packets gave no frame."""
        intervals = step / self._interval
        would_fit = max(0, round(intervals) - 1)
        is_on_beat = abs(intervals - round(intervals)) < _BEAT_SLACK
        was_steady = self._steady_frames >= _STEADY_FRAMES
        self._steady_frames = self._steady_frames + 1 if is_on_beat and not would_fit else 0
        # A pause is no loss in a video of variable rate, so it counts only with a sign of damage.
        # A transport stream may give none, but as a rule it keeps a fixed rate.
        missed_a_beat = self._format == "mpegts" and was_steady and is_on_beat
        if (self._frames_in_doubt or missed_a_beat) and step < _LONGEST_HOLE:
            return would_fit
        # Each field of an interlaced frame may be a packet.
        return min(missed, would_fit) if is_interlaced else missed


def display_matrix(frame: Any) -> tuple[int, int, int, int]:
    """(a, b, c, d), where a stored pixel (x, y) is shown at (ax + cy, bx + dy)."""
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(data, np.int32)[:5].tolist()
    return a, b, c, d
