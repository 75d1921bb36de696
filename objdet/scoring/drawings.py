"""The `draw` folder: an annotated copy of each image and video, made from its rows."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from objdet.errors import ObjdetError
from objdet.files.listing import suffix_of
from objdet.images import Frame, read_pages
from objdet.results import Result
from objdet.scoring.mirror import LEDGER, Mirror
from objdet.scoring.rows import Row, encode_row
from objdet.scoring.sources import Sources, is_video
from objdet.video import VideoWriter, read_frames

# The lossy formats, with the longest side that each can hold.
_LONGEST_SIDE = {".jpg": 65_500, ".jpeg": 65_500, ".webp": 16_383}
_QUALITY = 90  # Pillow's 75 smears thin lines and small text.
_KEPT_SUFFIXES = {*_LONGEST_SIDE, ".png", ".bmp", ".tif", ".tiff"}


def drawing_name(key: str) -> str:
    """The source's own name. A new suffix is added to the old one, to keep a.gif from a.jpg."""
    if is_video(key):
        return key if key.lower().endswith(".mp4") else f"{key}.mp4"
    return key if suffix_of(key) in _KEPT_SUFFIXES else f"{key}.jpg"


class Drawings:
    def __init__(self, folder: Path, sources: Sources) -> None:
        """Refuses at once if any drawing would replace a file that is not its own earlier one."""
        self._mirror = Mirror(folder)
        self._sources, self._root = sources, sources.root
        renamed = {name: key for key in sources.keys if (name := drawing_name(key)) != key}
        for key in sources.keys:
            if key in renamed:
                raise ObjdetError(f"{renamed[key]} and {key} would have one drawing; rename one")
            self._check_replaceable(drawing_name(key), key)

    def write(self, row: Row, *, is_new: bool) -> None:
        """A new row is always drawn: its picture may have changed, even if the row has not."""
        key, content = row["image"], encode_row(row)
        name, source = drawing_name(key), self._root / key
        if not is_new and self._mirror.is_made_from(name, content):
            return
        picture = Result.from_dict(row).draw(self._sources.image(key))
        if longest := _LONGEST_SIDE.get(suffix_of(name)):
            picture.thumbnail((longest, longest))
        with self._mirror.writing(name, source, content) as draft:
            picture.save(draft, None, **({"quality": _QUALITY} if longest else {}))

    def has_video(self, key: str, run: bytes) -> bool:
        return self._mirror.is_made_from(drawing_name(key), run)

    def write_video(self, key: str, rows: Iterator[Row], *, stride: int, run: bytes) -> None:
        """Decodes the video again in step with `rows`, so that earlier runs' rows serve too."""
        source = self._root / key
        frames = read_frames(source, stride=stride, on_lost=lambda indices: None)
        with (
            self._mirror.writing(drawing_name(key), source, run) as draft,
            VideoWriter(draft, like=source, stride=stride) as writer,
        ):
            for row in rows:
                frame = _frame_of(row, frames)
                writer.write(Result.from_dict(row).draw(frame), frame.time)

    def write_pages(self, key: str, rows: Iterator[Row], *, is_new: bool) -> None:
        """A picture for each page: `scan.tif.0.png` for the first of `scan.tif`."""
        source = self._root / key
        pages = read_pages(source)
        for row in rows:
            name, content = f"{key}.{row['frame']}.png", encode_row(row)
            self._check_replaceable(name, key)
            if is_new or not self._mirror.is_made_from(name, content):
                with self._mirror.writing(name, source, content) as draft:
                    Result.from_dict(row).draw(_frame_of(row, pages)).save(draft)

    def _check_replaceable(self, name: str, key: str) -> None:
        if self._mirror.has(name) and not self._mirror.is_about(name, self._root / key):
            raise ObjdetError(
                f"drawing {key} would overwrite {self._mirror.folder / name}, which is not "
                "objdet's drawing of it; choose another folder for the drawings"
            )


def _frame_of(row: Row, frames: Iterator[Frame]) -> Frame:
    for frame in frames:
        if frame.index == row["frame"]:
            return frame
    raise ObjdetError(f"{row['image']} has changed since it was scored")


def without_drawings(sources: Sources, draw: Path | None) -> Sources:
    """Leave out objdet's own drawings in `draw` and in any folder below the root.

    To score drawings on purpose, name their folder or the files themselves.
    """
    target = Path(os.path.realpath(draw)) if draw else None
    named = set(sources.named)

    @cache
    def mirrors(folder: str) -> list[tuple[int, Mirror]]:
        """The ledgers at and above a folder, each with the length of its part of a key."""
        above = mirrors(folder.rpartition("/")[0]) if folder else []
        path = sources.root / folder
        if os.path.lexists(path / LEDGER) and (folder or path.resolve() == target):
            return [*above, (len(folder) + bool(folder), Mirror(path))]
        return above

    def is_drawing(key: str) -> bool:
        for start, mirror in mirrors(key.rpartition("/")[0]):
            if mirror.wrote(key[start:]):
                return mirror.folder == target or sources.root / key not in named
        return False

    keys = [key for key in sources.keys if not is_drawing(key)]
    if not keys:
        raise ObjdetError(f"{sources.root}: no images found but objdet's own drawings")
    passed_over = [key for key in sources.passed_over if not is_drawing(key)]
    return replace(sources, keys=keys, passed_over=passed_over)
