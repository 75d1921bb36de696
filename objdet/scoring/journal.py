"""An output file that survives crashes: its rows so far, and the record of the run that made them.

Rows are appended to a JSON Lines file. That is the output itself for .jsonl; other formats are
made from it at the end. Every step is ordered so that a kill between any two can be resumed.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from objdet.checkpoints.atomic import remove_partials, replacing
from objdet.errors import ObjdetError
from objdet.scoring.files import append, sync
from objdet.scoring.formats import FORMAT_VERSION, WRITERS, import_parquet
from objdet.scoring.rows import Row, Scored, encode_row
from objdet.scoring.stamps import has_changed

_ROW_START = b'{"image": '


class _Versioned(BaseModel):
    objdet_format: int


class RunRecord(_Versioned):
    """What is kept beside an output, as `OUTPUT.run.json`.

    `relative_root` leads from the output's folder to `root`, so that the two can move together.
    `written` holds the SHA-256 of a converted output, to tell it from one that was edited since.
    """

    model: str
    settings: dict[str, Any]
    labels: list[str]
    root: str
    relative_root: str
    written: list[str] = []


class Journal:
    """Construct it, then hold `locked()` around `begin`, `rows`, `append` and `finish`."""

    def __init__(self, output: Path, root: Path, *, overwrite: bool) -> None:
        suffix = output.suffix.lower()
        if suffix != ".jsonl" and suffix not in WRITERS:
            raise ObjdetError(f"{output}: the output must end in .jsonl, .json, .csv or .parquet")
        if suffix == ".parquet":
            import_parquet()
        # Resolved, so that two names for one file share a lock and a record.
        self.output = Path(os.path.realpath(output))
        if self.output.suffix.lower() != suffix or (self.output.exists() and not output.is_file()):
            raise ObjdetError(f"{output} is a folder, or a link to another kind of file")
        self._write = WRITERS.get(suffix)
        self._rows = self._beside("{}.rows.jsonl") if self._write else self.output
        self._record_path = self._beside("{}.run.json")
        self._stamps = self._beside(".{}.stamps")
        self._root = root.resolve()
        self._overwrite = overwrite
        self._record: RunRecord | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out, and refuse what can be refused without knowing the model."""
        self.output.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._beside(".{}.lock")).acquire(blocking=False)
        except Timeout:
            raise ObjdetError(f"another run is writing to {self.output}") from None
        with lock:
            for path in (self.output, self._rows, self._record_path):
                remove_partials(path)
            if not self._overwrite and (_has_content(self._rows) or _has_content(self.output)):
                self._record = self._resumable_record()
            yield

    def begin(self, model: str, labels: Sequence[str], settings: dict[str, Any]) -> None:
        """Check that the earlier run had these settings, or else start from nothing."""
        if self._record is None:
            # The old rows go first: they must never be found beside the new record.
            self.output.unlink(missing_ok=True)
            self._rows.unlink(missing_ok=True)
            self._stamps.unlink(missing_ok=True)
            same_drive = self._root.drive == self.output.drive
            relative = os.path.relpath(self._root, self.output.parent) if same_drive else self._root
            self._record = RunRecord(
                objdet_format=FORMAT_VERSION,
                model=model,
                settings=settings,
                labels=list(labels),
                root=str(self._root),
                relative_root=str(relative),
            )
            self._save(self._record)
            self._rows.touch()
            return
        for name, value in settings.items():
            before = self._record.settings.get(name)
            if before != value and name == "fingerprint":
                raise self._refusal(f"was made by another model ({self._record.model})")
            if before != value:
                raise self._refusal(f"was made with {name}={before}, not {value}")

    def rows(self, start: int = 0) -> Iterator[tuple[int, Row]]:
        """Each row from byte `start` on, with its offset. A torn last line is cut off."""
        offset = start
        with self._rows.open("rb") as file:
            file.seek(start)
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n") and (offset or _could_start_a_row(line)):
                    os.truncate(self._rows, offset)
                    return
                if not line.isspace():
                    yield offset, self._parse(line, number)
                offset += len(line)

    def append(self, batch: Sequence[Scored]) -> None:
        # Stamps go first, so that no row is without one. Each starts with its line break, to end
        # a line that a full disk tore.
        stamps = [f"\n{json.dumps([row['image'], *stamp])}" for row, stamp in batch if stamp]
        append(self._stamps, "".join(stamps).encode())
        append(self._rows, b"".join(encode_row(row) for row, _ in batch))

    def changed_sources(self) -> set[str]:
        """The keys of the files that differ from their latest stamp."""
        changed: set[str] = set()
        with suppress(FileNotFoundError), self._stamps.open("rb") as file:
            for line in file:
                try:
                    key, time, size, digest = json.loads(line)
                except ValueError:
                    continue
                differs = has_changed(f"{self._root}/{key}", (time, size, digest))
                changed.add(key) if differs else changed.discard(key)
        return changed

    def drop(self, is_stale: Callable[[Row], bool]) -> None:
        """Remove rows, so that their images can be scored again."""
        with replacing(self._rows) as draft, draft.open("wb") as file:
            file.writelines(encode_row(row) for _, row in self.rows() if not is_stale(row))

    def finish(self) -> None:
        """Put the rows on the disk, and convert them if the output is in another format."""
        sync(self._rows)
        record = self._record
        if self._write is None or record is None:
            return
        with replacing(self.output) as draft:
            self._write(draft, lambda: (row for _, row in self.rows()), record.labels)
            # Both files count as ours until the rename, on whichever side of it a kill falls.
            record.written = [*self._check_unedited(record), _sha256(draft)]
            self._save(record)

    def _resumable_record(self) -> RunRecord:
        try:
            fields = json.loads(self._record_path.read_bytes())
            version = _Versioned.model_validate(fields).objdet_format
            if version != FORMAT_VERSION:
                raise self._refusal(f"has format version {version}, which needs a newer objdet")
            record = RunRecord.model_validate(fields)
        except FileNotFoundError:
            raise self._refusal(
                f"exists, and without {self._record_path.name} it is not a run that objdet wrote"
            ) from None
        except ValueError:
            raise self._refusal(f"has a damaged record, {self._record_path.name}") from None
        moved_root = (self.output.parent / record.relative_root).resolve()
        if self._root not in (Path(record.root), moved_root):
            raise self._refusal(f"holds images from {record.root}, not from {self._root}")
        if self._write:
            self._check_unedited(record)
            if not self._rows.exists():
                raise self._refusal(f"cannot be resumed without {self._rows.name}")
        return record

    def _check_unedited(self, record: RunRecord) -> list[str]:
        """The converted output's digest, if there is one and it is as objdet left it."""
        if not _has_content(self.output):
            return []
        digest = _sha256(self.output)
        if digest not in record.written:
            raise self._refusal("has changed since objdet wrote it")
        return [digest]

    def _parse(self, line: bytes, number: int) -> Row:
        try:
            row: Row = json.loads(line)
            scored = {"width", "height", "detections"} <= row.keys()
            if isinstance(row["image"], str) and (scored or "error" in row):
                return row
        except (ValueError, KeyError, AttributeError):
            pass
        raise self._refusal(f"is damaged: line {number} of {self._rows.name} is not a row")

    def _save(self, record: RunRecord) -> None:
        with replacing(self._record_path) as draft:
            draft.write_text(json.dumps(dict(record), indent=1) + "\n", encoding="ascii")

    def _beside(self, pattern: str) -> Path:
        return self.output.with_name(pattern.format(self.output.name))

    def _refusal(self, reason: str) -> ObjdetError:
        return ObjdetError(
            f"{self.output} {reason}; choose another output, or pass --overwrite to start again"
        )


def _could_start_a_row(line: bytes) -> bool:
    return _ROW_START.startswith(line[: len(_ROW_START)])


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
