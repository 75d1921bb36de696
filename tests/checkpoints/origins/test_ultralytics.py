"""The kinds of file that Ultralytics leaves, and those that are refused."""

import types

import numpy as np
import pytest
import torch
from torch import nn

import objdet
from objdet.checkpoints.resolve import resolve
from testkit.parity import assert_faithful
from testkit.plain_yolo import plain_detections
from testkit.reference.yolo_file import named, save_pickled
from testkit.seeded_models import LABELS, PHOTOS
from testkit.yolo_models import SIDE, block, tiny_yolo_entries, tiny_yolo_parts
from tests.checkpoints.support import ON_CPU


class Call:
    """Pickled as a call of `function`, or of the class or function of that full name."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = named(function) if isinstance(function, str) else function, arguments, state

    def __reduce__(self):
        return self.reduced

    def __call__(self):
        raise AssertionError("pickle only asks that it be callable")


@pytest.fixture
def entries():
    return tiny_yolo_entries()


@pytest.fixture
def read(tmp_path):
    return lambda entries, **options: resolve(
        save_pickled(entries, tmp_path / "best.pt"), **options
    )


def assert_is_the_tiny_model(parts):
    expected = tiny_yolo_parts()
    assert (parts.spec, parts.labels) == (expected.spec, LABELS)
    torch.testing.assert_close(parts.weights, expected.weights)


def convolutions(model):
    return [module for module in model.modules() if hasattr(module, "act")]


@pytest.mark.parametrize("package", ["ultralytics", "ultralytics.yolo"])
@pytest.mark.parametrize("keeps_raw_weights", [False, True])
def test_a_mid_training_file_gives_its_averaged_weights(entries, read, package, keeps_raw_weights):
    averaged = entries["model"]
    averaged.args = Call(f"{package}.utils.IterableSimpleNamespace", state={"imgsz": 320})
    averaged.criterion = types.SimpleNamespace(
        bce=nn.BCEWithLogitsLoss(), device=torch.device("cpu")
    )
    raw = tiny_yolo_entries(masks=False)["model"] if keeps_raw_weights else None
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    entries |= {
        "model": raw,
        "ema": averaged,
        "optimizer": optimizer,
        "best_fitness": np.float64(1),
    }
    assert_is_the_tiny_model(read(entries))


def test_a_fused_file_in_fp32(entries, read):
    for module in convolutions(entries["model"].float()):
        module.conv = nn.utils.fuse_conv_bn_eval(module.conv, module.bn)
        del module.bn
        module.forward = Call(getattr, module, "forward_fuse")
    assert_is_the_tiny_model(read(entries))


def test_an_early_file_written_with_dill(entries, read):
    for module in entries["model"].modules():
        if type(module).__module__.startswith("ultralytics.nn.modules"):
            module.__class__ = named(f"ultralytics.nn.modules.{type(module).__name__}")
        vars(module)["_non_persistent_buffers_set"] = Call(Call("dill._dill._load_type", "set"), [])
    entries["model"].names = list(LABELS)
    assert_is_the_tiny_model(read(entries))


def test_a_model_saved_alone_has_the_default_size(entries, read):
    assert read(entries["model"]).spec.preprocess.size.width == 640


@pytest.mark.parametrize(
    ("imgsz", "image_size", "expected"),
    [(100, None, (100, 100)), ([96, 160], None, (96, 160)), ([96, 160], 320, (192, 320))],
)
def test_the_size_comes_from_the_training_arguments(entries, read, imgsz, image_size, expected):
    entries["train_args"]["imgsz"] = imgsz
    size = read(entries, image_size=image_size).spec.preprocess.size
    assert (size.height, size.width) == expected


def test_an_odd_size_is_rounded_up(entries, tmp_path):
    path = save_pickled(entries, tmp_path / "best.pt")
    odd, even = (objdet.load(path, image_size=side, **ON_CPU) for side in (100, 128))
    assert odd.predict(PHOTOS["large.jpg"]).to_dict() == even.predict(PHOTOS["large.jpg"]).to_dict()


def test_names_may_be_numbers_or_out_of_order(entries, read):
    entries["model"].names = {2: "écrou", 0: 7, "1": "background"}
    assert read(entries).labels == ("7", "background", "écrou")


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(),
        nn.ReLU6(),
        nn.LeakyReLU(0.1),
        nn.LeakyReLU(),
        nn.Hardswish(),
        nn.Mish(),
        nn.GELU(),
    ],
    ids=str,
)
def test_other_activations(entries, activation, tmp_path):
    for module in convolutions(entries["model"]):
        module.act = activation if isinstance(module.act, nn.SiLU) else module.act
    model = objdet.load(save_pickled(entries, tmp_path / "best.pt"), **ON_CPU)
    pixels = objdet.read_image(PHOTOS["landscape.jpg"])
    expected = plain_detections(entries["model"].float(), pixels, SIDE, min_score=0.1)
    assert_faithful([(expected, model.predict(pixels, min_score=0.1))], 0.1)


@pytest.mark.parametrize(
    ("head", "words"),
    [
        ("Pose", "a pose model"),
        ("OBB26", "oriented boxes"),
        ("Classify", "a classifier"),
        ("Depth", "a depth model"),
        ("SemanticSegment", "semantic segmentation"),
        ("WorldDetect", "open-vocabulary"),
        ("YOLOESegment", "open-vocabulary"),
        ("RTDETRDecoder", "RT-DETR"),
        ("v10Detect", "YOLOv10"),
        ("MyDetect", "another kind"),
    ],
)
def test_another_head_is_named_before_any_block(entries, read, head, words):
    layers = entries["model"].model
    layers[-1].__class__, layers[3] = type(block(head)), block("SCDown", f=-1)
    with pytest.raises(objdet.CheckpointError, match=f"{words}.*{head}"):
        read(entries)


@pytest.mark.parametrize(
    ("path", "module", "words"),
    [
        ("model.3", block("RepNCSPELAN4", f=-1), "RepNCSPELAN4 at model.3"),
        ("model.3", block("A2C2f", f=-1), "A2C2f at model.3"),
        ("model.3.cv1", block("GhostConv"), "GhostConv at model.3.cv1"),
        ("model.3.m.0", named("my_fork.Bottleneck")(), "my_fork.Bottleneck"),
        ("model.3.m.0.attention", nn.Identity(), "extra part, attention"),
        ("model.14.extra", nn.Identity(), "extra part, extra"),
        ("model.1.act", nn.Tanh(), "Tanh"),
        ("model.1.bn", nn.GroupNorm(2, 16), "GroupNorm"),
        ("model.0.conv", nn.Conv2d(1, 16, 3, 2, 1), "1-channel"),
        ("model.0.conv", nn.Conv2d(4, 16, 3, 2, 1), "4-channel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_block_is_named(entries, read, path, module, words):
    parent, _, name = path.rpartition(".")
    entries["model"].get_submodule(parent).add_module(name, module)
    with pytest.raises(objdet.CheckpointError, match=words):
        read(entries)


@pytest.mark.parametrize(
    ("root", "words"),
    [
        ("models.yolo.DetectionModel", "old yolov5 repository"),
        ("ultralytics.nn.distill_model.DistillationModel", "distillation"),
    ],
)
def test_another_root_is_named(entries, read, root, words):
    entries["model"].__class__ = named(root)
    with pytest.raises(objdet.CheckpointError, match=words):
        read(entries)


def test_other_refusals(entries, read, tmp_path):
    with pytest.raises(objdet.CheckpointError, match="bare state dict of an Ultralytics"):
        read(entries["model"].state_dict())
    with pytest.raises(objdet.CheckpointError, match="quantisation-aware"):
        read(entries | {"modelopt": {}})
    with pytest.raises(objdet.CheckpointError, match="would run code"):
        read(entries | {"git": Call("os.getcwd")})
    with pytest.raises(objdet.CheckpointError, match="takes no config="):
        read(entries, config={"imgsz": 320})
    with pytest.raises(objdet.CheckpointError, match="it is from Ultralytics"):
        resolve("yolact_resnet50", weights=tmp_path / "best.pt")
