from functools import partial

import pytest

import objdet
from objdet.checkpoints.saved import save_model
from testkit.drawn_shapes import draw_split
from testkit.seeded_models import tiny_parts


@pytest.fixture(scope="session")
def tiny_detr(tmp_path_factory):
    path = tmp_path_factory.mktemp("start") / "tiny.safetensors"
    save_model(tiny_parts("detr_resnet50"), path)
    return path


@pytest.fixture
def shapes(tmp_path):
    draw_split(tmp_path / "shapes" / "train", 6)
    draw_split(tmp_path / "shapes" / "valid", 2, seed=1)
    return tmp_path / "shapes"


@pytest.fixture
def train(tiny_detr, shapes, tmp_path):
    """A run of two steps, unless it is told otherwise."""
    places = {"model": tiny_detr, "dataset": shapes, "output": tmp_path / "run"}
    return partial(objdet.train, **places, epochs=1, image_size=64, device="cpu", backend="torch")
