"""A damaged tree of modules is refused as it loads, or else it runs."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import objdet
from testkit.reference.yolo_file import save_pickled
from testkit.yolo_models import block, tiny_yolo_entries
from tests.checkpoints.support import ON_CPU

PIXELS = np.random.RandomState(0).randint(0, 256, (70, 100, 3), dtype=np.uint8)
ODD_VALUES = [None, "2", -1, 0, 2, 3, 10**9, 10**30, 0.5, float("nan"), (), (2, 2), (1, 2), [[1]]]
ODD_VALUES += [{}, [0, 0], torch.ones(3), torch.ones(0)]


def endless_list():
    value = [0]
    for _ in range(60):
        value = [value, value]
    return value


def damage(model, chance):
    """Spoil one setting, tensor or child, and say which."""
    modules = dict(model.named_modules())
    path, module = chance.choice(list(modules.items()))
    settings = [name for name in vars(module) if name[0] != "_" and name != "training"]
    tensors, children = dict(module.named_parameters(recurse=False)), dict(module.named_children())
    if not (names := [*settings, *tensors, *children]):
        return damage(model, chance)
    name = chance.choice(names)
    if name in tensors:
        tensor = tensors[name].data
        odd = chance.choice([tensor[:0], tensor[1:], tensor[None], tensor[0], tensor * torch.nan])
        value = chance.choice([None, nn.Parameter(odd), nn.Parameter(odd)])
    elif name in children:
        strangers = [other for other in modules.values() if module not in other.modules()]
        value = chance.choice([None, nn.Identity(), nn.Sequential(), chance.choice(strangers)])
    else:
        value = chance.choice(ODD_VALUES)
    setattr(module, name, value)
    return f"{path}.{name} = {value!r:.60}"


@pytest.mark.parametrize("seed", range(24))
def test_any_damage_is_refused_or_runs(seed, tmp_path):
    entries = tiny_yolo_entries(bins=[1, 16][seed % 2])
    print(damage(entries["model"], random.Random(seed)))
    try:
        model = objdet.load(save_pickled(entries, tmp_path / "best.pt"), **ON_CPU)
    except objdet.CheckpointError as error:
        assert "best.pt" in str(error)
    else:
        assert np.isfinite(model.predict(PIXELS).boxes).all()


def refusal(entries, folder):
    with pytest.raises(objdet.CheckpointError) as error:
        objdet.load(save_pickled(entries, folder / "best.pt"), **ON_CPU)
    return str(error.value)


@pytest.mark.parametrize(
    ("path", "name", "value", "words"),
    [
        ("model.1.conv", "stride", (1, 1), "strides"),
        ("model.4.conv", "stride", (3, 3), "sizes"),
        ("model.3.cv1.conv", "padding", (1, 1), "padding"),
        ("model.3.cv1.conv", "groups", 3, "groups"),
        ("model.3.cv1.conv", "stride", [[1]], "stride"),
        ("model.3", "f", 7, "reads the layers"),
        ("model.9", "f", [-1, 3], "sizes"),
        ("model.6", "n", 10**9, "layers"),
        ("model.6.m", "kernel_size", 10**9, "kernel"),
        ("model.7.m.0.attn", "num_heads", 3, "heads"),
        ("model.8", "scale_factor", torch.ones(3), "scale_factor"),
        ("model.8", "mode", endless_list(), "mode"),
        ("model.14", "stride", torch.tensor([8.0, 16.0, 64.0]), "strides"),
        ("model.14", "nc", 4, "4 classes"),
        ("model.0.bn", "running_var", -torch.ones(16), "variance"),
        ("model.0.bn", "running_mean", torch.full([16], torch.nan), "NaN"),
        ("", "names", {0: "a", 1: "b"}, "2 names"),
        ("", "names", [endless_list()] * 3, "names"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(path, name, value, words, tmp_path):
    entries = tiny_yolo_entries(masks=False)
    setattr(entries["model"].get_submodule(path), name, value)
    message = refusal(entries, tmp_path).partition("best.pt")[2]
    assert words in message


def test_joins_that_double_without_end_are_refused(tmp_path):
    entries = tiny_yolo_entries(masks=False)
    for _ in range(60):
        entries["model"].model.insert(1, block("Concat", d=1, f=[-1, -1]))
    assert "joins" in refusal(entries, tmp_path)


def test_deep_nesting_is_refused(tmp_path):
    entries = tiny_yolo_entries(masks=False)
    inner = entries["model"].model[3].m
    for _ in range(40):
        inner[0] = nn.Sequential(inner[0])
    assert "nested" in refusal(entries, tmp_path)
