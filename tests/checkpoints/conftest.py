import pytest

from objdet.checkpoints import finding
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origins import detectron2
from objdet.checkpoints.recipe import Hints
from objdet.checkpoints.resolve import resolve


@pytest.fixture
def from_yaml(tmp_path):
    def read(text):
        (tmp_path / "config.yaml").write_text(text, encoding="utf-8", newline="")
        return detectron2.read(Checkpoint(tmp_path / "model_final.pth", {}), Hints()).spec

    return read


@pytest.fixture(autouse=True)
def _free_the_disk(tmp_path):
    yield
    for path in tmp_path.glob("*.p*"):
        path.unlink()


@pytest.fixture
def resolve_tensors(monkeypatch, tmp_path):
    """Like `resolve`, on a file called `name` that would hold `tensors`."""

    def run(tensors, name="mine.pth", extras=None, zoo=None, **options):
        path = tmp_path / name
        path.touch()
        checkpoint = Checkpoint(path, tensors, extras or {})
        monkeypatch.setattr(finding, "read_checkpoint", lambda *_: checkpoint)
        return resolve(zoo, weights=path, **options) if zoo else resolve(path, **options)

    return run
