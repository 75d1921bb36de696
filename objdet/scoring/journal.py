"""An output file that survives crashes: its rows so far, and the record of the run that made them.

Rows are appended to a JSON Lines file. That is the output itself for .jsonl; other formats are
made from it at the end. Every step is ordered so that a kill between any two can be resumed.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from objdet.errors import ObjdetError
from objdet.files.atomic import remove_partials, replacing
from objdet.scoring.files import append, sync, whole_digest
from objdet.scoring.formats import FORMAT_VERSION, writer_for
from objdet.scoring.locking import lock_output
from objdet.scoring.rows import Row, Scored, encode_row
from objdet.scoring.settings import Settings, continued
from objdet.scoring.stamps import Stamps

if TYPE_CHECKING:
    from objdet.detector import Detector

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

    def __init__(self, output: Path, root: Path, *, overwrite: bool, polygons: bool) -> None:
        self._write = writer_for(output, polygons=polygons)
        suffix = output.suffix.lower()
        # Resolved, so that two names for one file share a lock and a record.
        self.output = Path(os.path.realpath(output))
        if self.output.suffix.lower() != suffix or (self.output.exists() and not output.is_file()):
            raise ObjdetError(f"{output} is a folder, or a link to another kind of file")
        self._rows = self._beside("{}.rows.jsonl") if self._write else self.output
        self._record_path = self._beside("{}.run.json")
        self._root = root.resolve()
        self.stamps = Stamps(self._beside(".{}.stamps"), self._root)
        self._overwrite = overwrite
        self._record: RunRecord | None = None
        self._rows_size = 0

    @property
    def is_resuming(self) -> bool:
        """Between `locked()` and `begin`: whether there is an earlier run to carry on."""
        return self._record is not None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out, and refuse what can be refused without knowing the model."""
        self.output.parent.mkdir(parents=True, exist_ok=True)
        with lock_output(self.output):
            for path in (self.output, self._rows, self._record_path):
                remove_partials(path)
            if not self._overwrite and (_has_content(self._rows) or _has_content(self.output)):
                self._record = self._resumable_record()
            yield

    def begin(self, model: "Detector", settings: Settings) -> Settings:
        """Carry on a run with these settings, or start anew. Gives the output's settings."""
        if self._record is None:
            # The old rows go first: they must never be found beside the new record.
            self.output.unlink(missing_ok=True)
            self._rows.unlink(missing_ok=True)
            self.stamps.path.unlink(missing_ok=True)
            same_drive = self._root.drive == self.output.drive
            relative = os.path.relpath(self._root, self.output.parent) if same_drive else self._root
            self._record = RunRecord(
                objdet_format=FORMAT_VERSION,
                model=model.name,
                settings=settings,
                labels=list(model.labels),
                root=str(self._root),
                relative_root=str(relative),
            )
            self._save(self._record)
            self._rows.touch()
            return settings
        record = self._record

        def refuse(difference: str) -> ObjdetError:
            if difference == "fingerprint":
                return self._refusal(f"was made by another model ({record.model})")
            if difference == "calibration":
                return self._refusal("was made with other calibration images")
            return self._refusal(f"was made with {difference}")

        if (joint := continued(record.settings, settings, model, refuse)) != record.settings:
            record.settings = joint
            self._save(record)
        self._rows_size = self._rows.stat().st_size
        return joint

    def rows(self, start: int = 0) -> Iterator[tuple[int, Row]]:
        """Each row from byte `start` on, with its offset. A torn last line is cut off."""
        self._check_rows_in_place()
        offset = start
        with self._rows.open("rb") as file:
            file.seek(start)
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n") and (offset or _could_start_a_row(line)):
                    if not _is_json(line):
                        os.truncate(self._rows, offset)
                        self._rows_size = offset
                        return
                    self._append(b"\n")  # Some editors take it off a file's last line.
                if not line.isspace():
                    yield offset, self._parse(line, number)
                offset += len(line)

    def append(self, batch: Sequence[Scored]) -> None:
        self._check_rows_in_place()
        # Stamps go first, so that no row is without one.
        self.stamps.add((row["image"], stamp) for row, stamp in batch if stamp)
        self._append(b"".join(encode_row(row) for row, _ in batch))

    def drop(self, is_stale: Callable[[Row], bool]) -> None:
        """Remove rows, so that their images can be scored again."""
        with replacing(self._rows) as draft, draft.open("wb") as file:
            file.writelines(encode_row(row) for _, row in self.rows() if not is_stale(row))
            size = file.tell()
        self._rows_size = size

    def finish(self) -> None:
        """Put the rows on the disk, and convert them if the output is in another format."""
        self._check_rows_in_place()
        sync(self._rows)
        record = self._record
        assert record is not None
        if self._write is None:
            if not self._record_path.exists():  # Moved during the run.
                self._save(record)
            return
        with replacing(self.output) as draft:
            self._write(draft, lambda: (row for _, row in self.rows()), record.labels)
            # Both files count as ours until the rename, on whichever side of it a kill falls.
            record.written = [*self._check_unedited(record), whole_digest(draft).hex()]
            self._save(record)

    def _append(self, data: bytes) -> None:
        append(self._rows, data)
        self._rows_size += len(data)

    def _check_rows_in_place(self) -> None:
        """Going on in a new file, or in someone else's, would end in success with rows missing."""
        if not self._rows.exists() or self._rows.stat().st_size != self._rows_size:
            raise ObjdetError(
                f"{self._rows} was moved, deleted or changed during the run; "
                "put it back, and the same command carries on"
            )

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
        digest = whole_digest(self.output).hex()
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


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
