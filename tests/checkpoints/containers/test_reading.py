import argparse
import collections
import io
import os
import pickle
import random
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from objdet import CheckpointError
from objdet.checkpoints.containers.reading import read_checkpoint
from objdet.checkpoints.containers.unpickling import fields

_SHARED = torch.arange(24.0)
TENSORS = collections.OrderedDict(
    {
        "conv.weight": _SHARED[:12].view(2, 6),
        "turned": _SHARED[12:].view(3, 4).T,
        "half": torch.tensor([1.5, -2.0], dtype=torch.float16),
        "double": torch.tensor([0.1], dtype=torch.float64),
        "bn.num_batches_tracked": torch.tensor(7),
        "empty": torch.zeros(0, 3),
    }
)
ARRAYS = {key: tensor.numpy() for key, tensor in TENSORS.items()}


def saved(content, *, legacy=False, **options):
    file = io.BytesIO()
    torch.save(content, file, _use_new_zipfile_serialization=not legacy, **options)
    return file.getvalue()


def rezipped(archive, edit=lambda data: data, compression=zipfile.ZIP_STORED):
    """A PyTorch archive with its pickle edited, and checksums to match."""
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(archive)) as old,
        zipfile.ZipFile(file, "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(".pkl") else old.read(name))
    return file.getvalue()


def on_cuda(data):
    assert b"X\x03\0\0\0cpu" in data
    return data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:3")


def under_numpy_1(data):
    assert b"numpy._core." in data
    return data.replace(b"numpy._core.", b"numpy.core.")


def zipped(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, "")
    return file.getvalue()


FORMS = {
    "zip": saved(TENSORS),
    "zip, protocol 5": saved(TENSORS, pickle_protocol=5),
    "zip, compressed": rezipped(saved(TENSORS), compression=zipfile.ZIP_DEFLATED),
    "zip, CUDA": rezipped(saved(TENSORS), on_cuda),
    "old format": saved({"meta": {}, "state_dict": TENSORS}, legacy=True),
    "old format, CUDA": on_cuda(saved(TENSORS, legacy=True)),
    "parameters": saved({k: torch.nn.Parameter(v, False) for k, v in TENSORS.items()}),
    "data parallel": saved({"model": {f"module.{k}": v for k, v in TENSORS.items()}}),
    "compiled, in Lightning": saved(
        {"state_dict": {f"model._orig_mod.{k}": v for k, v in TENSORS.items()}}
    ),
    "in a user's wrapper": saved({f"detector.net.{k}": v for k, v in TENSORS.items()}),
    "with an average": saved({"ema_state_dict": {"a": _SHARED}, "state_dict": TENSORS}),
    "under any name": saved({"epoch": 3, "net": TENSORS, "optimizer": {"state": {0: _SHARED}}}),
    **{
        f"pickle, protocol {protocol}": pickle.dumps({"model": ARRAYS, "__author__": ""}, protocol)
        for protocol in range(6)
    },
    "pickle, NumPy 1": under_numpy_1(pickle.dumps({"model": collections.OrderedDict(ARRAYS)}, 2)),
    "pickle, big-endian": pickle.dumps(
        {key: array.astype(array.dtype.newbyteorder(">")) for key, array in ARRAYS.items()}
    ),
    "safetensors": safetensors.torch.save({k: v.contiguous().clone() for k, v in TENSORS.items()}),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "model.pth").write_bytes(data)
        return read_checkpoint(tmp_path / "model.pth")

    return read


def assert_intact(checkpoint):
    torch.testing.assert_close(checkpoint.tensors, dict(TENSORS), rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tensors(read, form):
    checkpoint = read(FORMS[form])
    with checkpoint.path.open("r+b") as file:  # Tensors must not be mapped to the file.
        file.write(bytes(len(FORMS[form])))
    assert_intact(checkpoint)


def test_bfloat16_without_checksums(read):
    tensors = {"weight": torch.tensor([1.5, 3.0], dtype=torch.bfloat16)}
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(tensors)
    finally:
        torch.serialization.set_crc32_options(True)
    torch.testing.assert_close(read(data).tensors, tensors)


class HistoryBuffer:
    """Pickles as MMEngine's does: two arrays, and its own functions."""

    __module__ = "mmengine.logging.history_buffer"

    def mean(self):
        pass

    mean.__module__ = __module__

    def __getstate__(self):
        return {"_log_history": np.ones(3), "statistics_methods": {"mean": HistoryBuffer.mean}}


def mmengine_file():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("mmengine", "mmengine.logging", HistoryBuffer.__module__):
            patch.setitem(sys.modules, name, types.ModuleType(name))
        sys.modules[HistoryBuffer.__module__].HistoryBuffer = HistoryBuffer
        hub = {"log_scalars": {"train/loss": HistoryBuffer()}, "best": np.float64(0.4)}
        return saved(
            {
                "meta": {"dataset_meta": {"classes": ("nut",)}},
                "state_dict": TENSORS,
                "message_hub": hub,
                "param_schedulers": [{"milestones": collections.Counter([8, 11])}],
            }
        )


def test_mmengine_training_output(read):
    data = mmengine_file()
    assert b"__builtin__\ngetattr" in data
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(data), weights_only=True)
    checkpoint = read(data)
    assert_intact(checkpoint)
    assert checkpoint.extras["meta"] == {"dataset_meta": {"classes": ("nut",)}}


@pytest.mark.parametrize("edit", [bytes, under_numpy_1])
def test_rtodlab_training_output(read, edit):
    args = argparse.Namespace(img_size=416, root=Path("data"), device=torch.device("cpu"))
    checkpoint = read(rezipped(saved({"model": TENSORS, "mAP": np.float64(3), "args": args}), edit))
    assert_intact(checkpoint)
    assert fields(checkpoint.extras["args"])["img_size"] == 416


class Call:
    def __init__(self, function, *args):
        self.reduced = (function, args)

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize(
    "write", [saved, lambda content: saved(content, legacy=True), pickle.dumps], ids=range(3)
)
def test_a_pickle_that_would_run_code_is_refused(read, tmp_path, write):
    mark = tmp_path / "mark"
    for call in [
        Call(os.mkdir, str(mark)),
        Call(subprocess.call, ["touch", str(mark)]),
        Call(eval, f"open({str(mark)!r}, 'w')"),
        Call(mark.touch),
        Call(np.save, str(mark), 1),
        Call(torch.save, 1, str(mark)),
    ]:
        with pytest.raises(CheckpointError, match="would run code"):
            read(write({"model": ARRAYS, "extra": call}))
    assert [path.name for path in tmp_path.iterdir()] == ["model.pth"]


def test_a_module_that_a_pickle_names_is_not_imported(read, tmp_path, monkeypatch):
    (tmp_path / "bystander.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    data = pickle.dumps({"model": ARRAYS, "extra": argparse.Namespace(a=1)}, 2)
    assert_intact(read(data.replace(b"argparse\nNamespace", b"bystander\nThing")))
    assert "bystander" not in sys.modules


BAD_FILES = {
    "is empty": b"",
    "HTML": b"\n<!DOCTYPE html><html>Virus scan warning</html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n",
    "not a checkpoint": b"\xff\xd8\xff\xe0\0\x10JFIF",
    "not PyTorch's": zipped("weights/model.pth"),
    "TorchScript": zipped("model/constants.pkl"),
    "several sets of weights": saved({"teacher": TENSORS, "student": TENSORS}),
    "no state dict": saved([1, 2]),
    "array of '.O8'": pickle.dumps({"a": np.array([None])}),
    "larger than its storage": saved({"a": torch.zeros(1).expand(10**6, 10**6)}),
    "Bad CRC": saved(TENSORS).replace(_SHARED.numpy().tobytes(), bytes(96)),
    "nested too deeply": b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.",
    "cut short": b"\x80\x05\x96" + (1 << 30).to_bytes(8, "little"),
    "holds no": b"\x80\x02}r\xff\xff\xff\x7f.",  # The C unpickler would allocate 32 GB.
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files_name_their_cause(read, cause):
    with pytest.raises(CheckpointError, match=cause) as caught:
        read(BAD_FILES[cause])
    assert "model.pth" in str(caught.value)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(CheckpointError, match="No such file"):
        read_checkpoint(tmp_path / "absent.pth")
    with pytest.raises(CheckpointError, match="is a folder"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("form", ["zip", "old format", "pickle, protocol 4", "safetensors"])
def test_a_file_cut_anywhere_is_refused(read, form):
    data = FORMS[form]
    for length in [*range(9, len(data), 13), len(data) - 1]:
        with pytest.raises(CheckpointError, match="cut short"):
            read(data[:length])


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, source, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.randint(1, 8)
        data[at : at + rng.choice([1, 1, length])] = rng.choice(
            [rng.randbytes(1), data[source : source + length], b"\xff" * length, b""]
        )
    return bytes(data)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pickle's, about escapes in strings
@pytest.mark.parametrize(
    "form",
    ["zip", "inside zip", "old format", "pickle, protocol 2", "pickle, protocol 5", "safetensors"],
)
def test_fuzzed_files_load_or_give_a_one_line_error(read, form):
    rng, refused, training_file = random.Random(form), 0, mmengine_file()
    for _ in range(200):
        if form == "inside zip":
            data = rezipped(training_file, lambda data: mutate(data, rng))
        else:
            data = mutate(FORMS[form], rng)
        try:
            tensors = read(data).tensors
        except CheckpointError as error:
            assert "\n" not in str(error)
            refused += 1
        else:
            assert all(tensor.clone().numel() < 1000 for tensor in tensors.values())
    assert refused > 50
