"""One pass over the sources: take up earlier rows, score the rest, and write everything out."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, filterfalse, islice
from typing import TYPE_CHECKING, BinaryIO

from objdet.errors import ObjdetError
from objdet.images import Frame, read_image, read_pages
from objdet.options import BatchOptions
from objdet.scoring.drawings import Drawings
from objdet.scoring.journal import Journal
from objdet.scoring.progress import progress_bar
from objdet.scoring.rows import Row, Scored, encode_row, frame_rows, in_source_order
from objdet.scoring.sources import Sources, is_video
from objdet.scoring.stamps import take_stamp
from objdet.scoring.summary import Failure, Summary
from objdet.scoring.yolo import YoloLabels
from objdet.video import read_frames

if TYPE_CHECKING:
    from objdet.detector import Detector

# How many earlier rows are held at once to be drawn: enough to keep the drawing threads busy.
_CATCH_UP_ROWS = 256
# Capped, since each thread holds a whole picture.
DRAWING_THREADS = min(8, os.cpu_count() or 1)
_SPOILT = "it has changed and cannot be read, so its row is still that of the earlier file"


def _exhaust(steps: Iterator[object]) -> None:
    for _ in steps:
        pass


@dataclass
class _FramesSoFar:
    """Where a file's rows start in the journal, how many there are, and the last frame's index."""

    offset: int = 0
    rows: int = 0
    last: int = -1


@dataclass
class Run:
    """`score` turns keys into batches of rows. `settings` is what a drawn video is made from.

    `page_counts` lists the files with several pages. With `pages`, those are scored like videos.
    """

    model: "Detector"
    sources: Sources
    output: Journal | BinaryIO | None
    drawings: Drawings | None
    yolo: YoloLabels | None
    options: BatchOptions
    stride: int
    page_counts: Mapping[str, int]
    pages: bool
    settings: bytes
    score: Callable[[Sequence[str]], Iterator[list[Scored]]]
    threads: Executor
    progress: bool
    _counts: Counter[str] = field(default_factory=Counter)
    _failures: dict[str, str] = field(default_factory=dict)
    _lost_frames: Counter[str] = field(default_factory=Counter)
    _images: int = 0

    def execute(self) -> Summary:
        started = time.perf_counter()
        pending = dict.fromkeys(self.sources.keys)
        framed = {
            key: _FramesSoFar()
            for key in pending
            if is_video(key) or (self.pages and key in self.page_counts)
        }
        if isinstance(self.output, Journal):
            self._resume(self.output, pending, framed)
        resumed = self._images
        self._score_images([key for key in pending if key not in framed])
        for key, so_far in framed.items():
            if key in pending:
                self._score_frames(key, so_far)
        if isinstance(self.output, Journal):
            self.output.finish()
        return Summary(
            scored=self._images - resumed,
            resumed=resumed,
            failures=tuple(map(Failure._make, self._failures.items())),
            counts=dict(self._counts.most_common()),
            seconds=time.perf_counter() - started,
            kept_labels=tuple(sorted(self.yolo.kept)) if self.yolo else (),
            skipped_videos=tuple(filter(is_video, self.sources.passed_over)),
            unsupported_files=tuple(filterfalse(is_video, self.sources.passed_over)),
            skipped_pages=sum(n - 1 for key, n in self.page_counts.items() if key not in framed),
            lost_frames=self._lost_frames.total(),
        )

    def _resume(
        self, journal: Journal, pending: dict[str, None], framed: dict[str, _FramesSoFar]
    ) -> None:
        """Count the rows there are, and take their images off `pending`."""
        # Nothing says that a pipe carries the picture that it did before.
        changed = (journal.stamps.changed() | self.sources.piped.keys()) & pending.keys()
        # A changed file that cannot be read keeps its row: an error would be worth less.
        spoilt = {key for key in changed if not self._is_readable(key, whole=False)}
        self._failures |= dict.fromkeys(sorted(spoilt), _SPOILT)
        changed -= spoilt
        gains_pages = framed.keys() & self.page_counts.keys()

        def is_stale(row: Row) -> bool:
            is_first_page_alone = "frame" not in row and "error" not in row
            return row["image"] in changed or (row["image"] in gains_pages and is_first_page_alone)

        if changed or gains_pages:
            journal.drop(is_stale)
        failed = []
        behind: list[Row] = []
        for offset, row in journal.rows():
            key = row["image"]
            self._count(row)
            if "error" in row:
                failed.append(key)
            elif key not in pending:
                continue
            elif key in spoilt:
                del pending[key]
            elif "frame" in row:
                so_far = framed.setdefault(key, _FramesSoFar())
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
            if key in pending:
                is_mended = self._is_readable(key, whole=key in framed)
            else:
                # A folder that can now be listed, so its images have taken its place.
                is_mended = os.path.isdir(self.sources.root / key)  # noqa: PTH112
            if is_mended:
                mended.add(key)
                self._failures.pop(key, None)
            else:
                pending.pop(key, None)
        if mended:
            journal.drop(lambda row: "error" in row and row["image"] in mended)
            for so_far in framed.values():
                so_far.offset = 0

    def _is_readable(self, key: str, *, whole: bool) -> bool:
        """Whether its first picture can be read or, with `whole`, every frame."""
        try:
            if whole or is_video(key):
                _exhaust(islice(self._frames(key), None if whole else 1))
            else:
                read_image(self.sources.image(key))
        except ObjdetError:
            return False
        return True

    def _frames(self, key: str) -> Iterator[Frame]:
        """A video's frames, or another file's pages."""

        def on_lost(indices: range) -> None:
            self._lost_frames[key] += len(indices)

        path = self.sources.root / key
        self._lost_frames[key] = 0
        if is_video(key):
            yield from read_frames(path, stride=self.stride, on_lost=on_lost)
        else:
            yield from read_pages(path, stride=self.stride)

    def _score_images(self, keys: list[str]) -> None:
        if not keys:
            return
        batches = self.score(keys)
        if not isinstance(self.output, Journal):
            # A row goes out as soon as it can, unless drawings are to be made side by side.
            batches = in_source_order(batches, keys, DRAWING_THREADS if self.drawings else 1)
        with progress_bar(len(keys), "images", show=self.progress) as advance:
            for batch in batches:
                self._record(batch)
                self._write_files([row for row, _ in batch], is_new=True)
                advance(len(batch))

    def _score_frames(self, key: str, so_far: _FramesSoFar) -> None:
        def new_rows() -> Iterator[Row]:
            root = self.sources.root
            needs_stamp = isinstance(self.output, Journal) and not so_far.rows
            stamp = take_stamp(root / key) if needs_stamp else None
            frames = (frame for frame in self._frames(key) if frame.index > so_far.last)
            rows = frame_rows(self.model, root, key, frames, self.options)
            with progress_bar(None, "frames", show=self.progress) as advance:
                for row in rows:
                    self._record([(row, stamp)])
                    stamp = None
                    advance(1)
                    if "error" not in row:
                        yield row

        # Frames are scored as the drawing asks for them; the first shows whether any is new.
        fresh = new_rows()
        first = list(islice(fresh, 1))
        if (drawings := self.drawings) and (first or so_far.rows):
            rows = chain(self._earlier_frames(key, so_far), first, fresh)
            if not is_video(key):
                drawings.write_pages(key, rows, is_new=bool(first))
            elif first or not drawings.has_video(key, self.settings):
                drawings.write_video(key, rows, stride=self.stride, run=self.settings)
        _exhaust(fresh)

    def _earlier_frames(self, key: str, so_far: _FramesSoFar) -> Iterator[Row]:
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
            _exhaust(self.threads.map(partial(self._draw, is_new=is_new), scored))

    def _draw(self, row: Row, *, is_new: bool) -> None:
        try:
            if self.drawings:
                self.drawings.write(row, is_new=is_new)
        except ObjdetError as error:
            # The image has changed or gone since it was scored. Its row stands.
            self._failures[row["image"]] = f"not drawn: {error}"
        except MemoryError:
            self._failures[row["image"]] = "not drawn: there is not enough memory"
