import io
import pickle

import pytest
import torch
from torch import nn

from objdet import CheckpointError
from objdet.checkpoints.containers.reading import read_checkpoint
from objdet.checkpoints.containers.unpickling import StandIn, unpickle
from objdet.checkpoints.resolve import resolve
from tests.checkpoints.checkpoint_files import save


@pytest.mark.parametrize("entry", ["", "model", "ema"])
def test_a_pickled_module_becomes_a_tree(tmp_path, entry):
    activation = nn.SiLU()
    conv, norm = nn.Conv2d(3, 4, 3, stride=2, bias=False), nn.BatchNorm2d(4, eps=1e-3)
    model = nn.Sequential(nn.Sequential(conv, norm, activation), activation).half()
    model.add_module("fused_away", None)
    model.stride = torch.tensor([8.0, 16.0])
    path = save({entry: model, "epoch": 3} if entry else model, tmp_path / "best.pt")
    checkpoint = read_checkpoint(path)
    root = checkpoint.modules[entry]
    assert (list(root.children), list(root.children["0"].children)) == (["0", "1"], ["0", "1", "2"])
    read_conv, read_norm, _ = root.children["0"].children.values()
    assert read_conv.kind == "torch.nn.modules.conv.Conv2d"
    assert (read_conv.attributes["stride"], read_norm.attributes["eps"]) == ((2, 2), 1e-3)
    assert root.attributes["stride"].tolist() == [8, 16]
    assert checkpoint.extras == ({"epoch": 3} if entry else {})
    for read, module in (read_conv, conv), (read_norm, norm):
        torch.testing.assert_close(read.tensors, dict(module.state_dict()), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match=r"best\.pt: it is a whole pickled model"):
        resolve(path)


def test_a_tree_that_shared_children_make_endless_is_refused(tmp_path):
    model = nn.Identity()
    for _ in range(40):
        model = nn.Sequential(model, model)
    with pytest.raises(CheckpointError, match="too many modules"):
        read_checkpoint(save(model, tmp_path / "model.pt"))


def test_dill_may_look_up_only_types_that_hold_data():
    def calling(name):
        lookup = b"cdill._dill\n_load_type\n(V" + name + b"\ntR"
        return io.BytesIO(lookup + pickle.EMPTY_TUPLE + pickle.REDUCE + pickle.STOP)

    assert isinstance(unpickle(calling(b"set")), StandIn)
    with pytest.raises(CheckpointError, match="would run code"):
        unpickle(calling(b"FunctionType"))
