"""A run's folder. Each file is replaced whole, so the run may be killed at any moment."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter

from objdet.errors import ObjdetError, first_line
from objdet.files.atomic import remove_partials, replacing, write_file
from objdet.scoring.locking import lock_output
from objdet.training.schedule import Progress

_VERSION = 1
_START_AGAIN = "choose another output, or pass overwrite to discard it"


class Settings(NamedTuple):
    """What makes two commands the same run. `model` and `dataset` are fingerprints."""

    model: str
    dataset: str
    epochs: int | None
    minutes: float | None
    image_size: int | None
    batch_size: int
    learning_rate: float
    augment: bool
    mirror: bool
    seed: int


class RunFolder:
    """`record` says what was asked for and how it went; `state` is there until the run ends."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self.settings = path, settings
        self.model, self.state = path / "model.safetensors", path / "resume.pt"
        self.curves, self.predictions = path / "curves.png", path / "predictions.jpg"
        self.record = path / "training.json"
        self._products = (self.state, self.model, self.curves, self.predictions)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = lock_output(self.model)
        except OSError as error:
            raise ObjdetError(f"cannot write to {self.path}: {error.strerror or error}") from error
        with lock:
            for file in (*self._products, self.record):
                remove_partials(file)
            yield

    def check_is_ours(self) -> None:
        """Refuse a folder whose files are not those of a run with these settings."""
        if not (found := next(filter(Path.exists, self._products), None)):
            return
        earlier = self._read_record().get("settings")
        if not isinstance(earlier, dict):
            raise ObjdetError(f"{found} exists, and is not from a training run; {_START_AGAIN}")
        asked = self.settings._asdict()
        if changed := [name for name, value in asked.items() if earlier.get(name) != value]:
            raise ObjdetError(
                f"{self.path} holds a run that differs in {', '.join(changed)}; {_START_AGAIN}"
            )

    @property
    def is_finished(self) -> bool:
        return self.model.exists() and self._read_record().get("finished") is True

    def clear(self) -> None:
        for file in (*self._products, self.record):
            file.unlink(missing_ok=True)

    def write_record(self, progress: Progress, finished: bool = False) -> None:
        record = {
            "version": _VERSION,
            "settings": self.settings._asdict(),
            "finished": finished,
            "image_size": progress.image_size,
            "validation_images": progress.validation_images,
            "best": progress.best and asdict(progress.best),
            "history": [asdict(point) for point in progress.history],
            "losses": [round(loss, 4) for loss in progress.losses],
        }
        write_file(self.record, json.dumps(record, indent=2).encode() + b"\n", "write")

    def finish(self, progress: Progress) -> None:
        self.write_record(progress, finished=True)
        self.state.unlink(missing_ok=True)

    def save_state(self, progress: Progress, learner: dict[str, Any]) -> None:
        try:
            with replacing(self.state) as partial, partial.open("wb") as file:
                torch.save({"progress": asdict(progress), "learner": learner}, file)
        except (OSError, RuntimeError) as error:
            raise ObjdetError(f"cannot write to {self.state}: {first_line(error)}") from error

    def load_state(self) -> tuple[Progress, dict[str, Any]]:
        try:
            state = torch.load(self.state, "cpu", weights_only=True)
            return TypeAdapter(Progress).validate_python(state["progress"]), state["learner"]
        except (EOFError, KeyError, OSError, RuntimeError, ValueError, pickle.PickleError) as error:
            raise ObjdetError(f"{self.state} is damaged; {_START_AGAIN}") from error

    def _read_record(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.record.read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):
            return {}
