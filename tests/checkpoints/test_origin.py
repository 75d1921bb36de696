"""The seam for origins: a new one is its record and a line in the table."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import objdet
from objdet.checkpoints.keys import Keys, Rule
from objdet.checkpoints.origin import Origin
from objdet.checkpoints.origins import ORIGINS
from objdet.checkpoints.recipe import Recipe, Sources
from objdet.checkpoints.resolve import describe, resolve
from objdet.specs import ModelSpec
from testkit.seeded_models import tiny_parts

STEM = "body.backbone.stem"


@pytest.mark.parametrize("entry", objdet.list_models(), ids=lambda entry: entry.name)
def test_each_zoo_entry_has_an_origin_that_can_read_it(entry):
    assert entry.origin in ORIGINS
    assert entry.spec or ORIGINS[entry.origin].library


class Arguments:
    def __reduce__(self):
        return Arguments, (), {"size": 128}


class Homemade(nn.Module):
    """A framework that pickles its whole model. Only its stem has a norm."""

    def __init__(self, parts, eps):
        super().__init__()
        self.spec, self.names = parts.spec.model_dump_json(), dict(enumerate(parts.labels))
        self.arguments = Arguments()
        for key, tensor in parts.weights.items():
            *path, name = key.split(".")
            module = self
            for step in path:
                if not hasattr(module, step):
                    module.add_module(step, nn.Module())
                module = getattr(module, step)
            module.register_buffer(name, tensor)
        self.norm = nn.BatchNorm2d(len(parts.weights[f"{STEM}.bias"]), eps=eps)


def read(checkpoint, _):
    root = checkpoint.modules.get("ema") or checkpoint.modules["model"]
    return Recipe(
        ModelSpec.model_validate_json(root.attributes["spec"]).replace(classes=1),
        Sources.all("the pickled model"),
        names=tuple(root.attributes["names"].values()),
        names_source="its names",
        tensors=root.state_dict(),
        norm_epsilons={
            path: module.attributes["eps"]
            for path, module in root.walk()
            if module.kind.endswith(".BatchNorm2d")
        },
    )


def keys_of(_, present):
    layers = {key.rpartition(".")[0] for key in present}
    return Keys([Rule(STEM, STEM, "norm", biased=True), *(Rule(name, name) for name in layers)])


HOMEMADE = Origin(
    name="Homemade",
    module_signature=r"tests\..*\.Homemade$",
    data_calls=[f"{__name__}.Arguments"],
    read=read,
    keys=keys_of,
)


def test_an_origin_whose_files_hold_a_pickled_module(tmp_path, monkeypatch):
    parts, path = tiny_parts("retinanet_resnet50_mmdet"), tmp_path / "best.pt"
    torch.save({"model": Homemade(parts, eps=8), "ema": Homemade(parts, eps=3), "epoch": 4}, path)
    with pytest.raises(objdet.CheckpointError, match="would run code"):
        resolve(path)
    monkeypatch.setitem(ORIGINS, "homemade", replace(HOMEMADE, module_signature="other"))
    with pytest.raises(objdet.CheckpointError, match=r"best\.pt: it is a whole pickled model"):
        resolve(path)

    monkeypatch.setitem(ORIGINS, "homemade", HOMEMADE)
    found = resolve(path)
    assert (found.name, found.spec, found.labels) == ("best", parts.spec, parts.labels)
    # A variance of 1 and an epsilon of 3 halve the stem.
    halved = {key: tensor / 2 for key, tensor in parts.weights.items() if key.startswith(STEM)}
    torch.testing.assert_close(found.weights, parts.weights | halved)
    assert resolve(path, labels=["a", "N/A", "b"]).labels == ("a", "b")
    assert ("origin", "Homemade", "the pickled model's class") in describe(path)
    with pytest.raises(objdet.CheckpointError, match="it is from Homemade"):
        resolve("yolact_resnet50", weights=path)
