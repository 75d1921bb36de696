"""One pass over the sources: take up earlier rows, score the rest, and write everything out."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, BinaryIO

from objdet.errors import ObjdetError
from objdet.images import read_image
from objdet.scoring.drawings import Drawings
from objdet.scoring.journal import Journal
from objdet.scoring.progress import progress_bar
from objdet.scoring.rows import Options, Row, Scored, encode_row, in_order, video_rows
from objdet.scoring.sources import Sources, is_video
from objdet.scoring.stamps import take_stamp
from objdet.scoring.summary import Failure, Summary
from objdet.scoring.yolo import YoloLabels
from objdet.video import read_frames

if TYPE_CHECKING:
    from objdet.detector import Detector

_CATCH_UP_ROWS = 256


@dataclass
class _VideoSoFar:
    """Where a video's rows start in the journal, how many there are, and the last frame's index."""

    offset: int = 0
    rows: int = 0
    last: int = -1


@dataclass
class Run:
    """`score` turns keys into batches of rows. `settings` is what a drawn video is made from."""

    model: "Detector"
    sources: Sources
    output: Journal | BinaryIO | None
    drawings: Drawings | None
    yolo: YoloLabels | None
    options: Options
    stride: int
    settings: bytes
    score: Callable[[Sequence[str]], Iterator[list[Scored]]]
    threads: Executor
    progress: bool
    _counts: Counter[str] = field(default_factory=Counter)
    _failures: dict[str, str] = field(default_factory=dict)
    _images: int = 0

    def execute(self) -> Summary:
        started = time.perf_counter()
        pending = dict.fromkeys(self.sources.keys)
        videos = {key: _VideoSoFar() for key in pending if is_video(key)}
        if isinstance(self.output, Journal):
            self._resume(self.output, pending, videos)
        resumed = self._images
        self._score_images([key for key in pending if key not in videos])
        for key, so_far in videos.items():
            if key in pending:
                self._score_video(key, so_far)
        if isinstance(self.output, Journal):
            self.output.finish()
        return Summary(
            scored=self._images - resumed,
            resumed=resumed,
            failures=tuple(map(Failure._make, self._failures.items())),
            counts=dict(self._counts.most_common()),
            seconds=time.perf_counter() - started,
            kept_labels=tuple(sorted(self.yolo.kept)) if self.yolo else (),
        )

    def _resume(
        self, journal: Journal, pending: dict[str, None], videos: dict[str, _VideoSoFar]
    ) -> None:
        """Count the rows there are, and take their images off `pending`."""
        # A changed file that cannot be read keeps its row: an error would be worth less.
        changed = set(filter(self._is_readable, journal.changed_sources() & pending.keys()))
        if changed:
            journal.drop(lambda row: row["image"] in changed)
        failed = []
        behind: list[Row] = []
        for offset, row in journal.rows():
            key = row["image"]
            self._count(row)
            if key not in pending:
                continue
            if "error" in row:
                failed.append(key)
            elif key in videos:
                so_far = videos[key]
                so_far.offset = so_far.offset if so_far.rows else offset
                so_far.rows, so_far.last = so_far.rows + 1, row["frame"]
            else:
                del pending[key]
                behind.append(row)
            if len(behind) == _CATCH_UP_ROWS:
                self._write_files(behind, is_new=False)
                behind.clear()
        self._write_files(behind, is_new=False)

        mended = set()
        for key in failed:
            if self._is_readable(key):
                mended.add(key)
                self._failures.pop(key, None)
            else:
                pending.pop(key, None)
        if mended:
            journal.drop(lambda row: "error" in row and row["image"] in mended)
            for so_far in videos.values():
                so_far.offset = 0

    def _is_readable(self, key: str) -> bool:
        path = self.sources.root / key
        try:
            deque(read_frames(path), maxlen=0) if is_video(key) else read_image(path)
        except ObjdetError:
            return False
        return True

    def _score_images(self, keys: list[str]) -> None:
        if not keys:
            return
        batches = self.score(keys)
        if not isinstance(self.output, Journal):
            batches = in_order(batches, keys)
        with progress_bar(len(keys), "images", show=self.progress) as advance:
            for batch in batches:
                self._record(batch)
                self._write_files([row for row, _ in batch], is_new=True)
                advance(len(batch))

    def _score_video(self, key: str, so_far: _VideoSoFar) -> None:
        def new_rows() -> Iterator[Row]:
            root, after = self.sources.root, so_far.last
            stamp = None if so_far.rows else take_stamp(root / key)
            rows = video_rows(self.model, root, key, self.options, stride=self.stride, after=after)
            with progress_bar(None, "frames", show=self.progress) as advance:
                for row in rows:
                    self._record([(row, stamp)])
                    stamp = None
                    advance(1)
                    if "error" not in row:
                        yield row

        fresh = new_rows()
        first = list(islice(fresh, 1))
        drawings = self.drawings
        if drawings and (first or (so_far.rows and not drawings.has_video(key, self.settings))):
            rows = chain(self._earlier_frames(key, so_far), first, fresh)
            drawings.write_video(key, rows, stride=self.stride, run=self.settings)
        deque(fresh, maxlen=0)

    def _earlier_frames(self, key: str, so_far: _VideoSoFar) -> Iterator[Row]:
        if isinstance(self.output, Journal):
            rows = (row for _, row in self.output.rows(so_far.offset) if row["image"] == key)
            yield from islice(rows, so_far.rows)

    def _record(self, batch: list[Scored]) -> None:
        rows = [row for row, _ in batch]
        if isinstance(self.output, Journal):
            self.output.append(batch)
        elif self.output is not None:
            self.output.write(b"".join(map(encode_row, rows)))
            self.output.flush()
        for row in rows:
            self._count(row)

    def _count(self, row: Row) -> None:
        if "error" in row:
            self._failures[row["image"]] = row["error"]
        else:
            self._images += 1
            self._counts.update([found["label"] for found in row["detections"]])

    def _write_files(self, rows: list[Row], *, is_new: bool) -> None:
        """Make the label files and drawings of these rows, unless they are there already."""
        scored = [row for row in rows if "error" not in row]
        if self.yolo:
            for row in scored:
                self.yolo.write(row)
        if self.drawings:
            deque(self.threads.map(partial(self._draw, is_new=is_new), scored), maxlen=0)

    def _draw(self, row: Row, *, is_new: bool) -> None:
        try:
            if self.drawings:
                self.drawings.write(row, is_new=is_new)
        except ObjdetError as error:
            # The image has changed or gone since it was scored. Its row stands.
            self._failures[row["image"]] = f"not drawn: {error}"
