"""What a GPU would be asked to do at full size, traced on the meta device."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from triton.runtime.jit import KernelInterface

from objdet.checkpoints.parts import ModelParts
from objdet.checkpoints.resolve import resolve
from objdet.images import Frame
from objdet.models import build_network
from objdet.models.base import Network, Output
from objdet.nn.layers import Layer
from objdet.ops.resize import place
from objdet.options import Settings
from objdet.results import coco
from objdet.runtime import pipeline
from objdet.runtime.cuda.graphs import GraphCache
from objdet.runtime.cuda.kernels import SelfCheck, install_kernels
from objdet.runtime.engine import Engine, Input, pack
from objdet.runtime.target import Target
from objdet.zoo.manifest import find_model
from testkit.photo_sizes import photo_sizes
from testkit.reference.yolo_file import case_entries, save_pickled
from testkit.seeded_models import COMPOSITE, composite_spec
from tests.runtime.fake_cuda import SYNCS, FakeGpu, tensors_in

META = torch.device("meta")
# Operations that compute something, in one forward.
BUDGETS = {
    COMPOSITE: 620,
    "cascade_mask_rcnn_resnet50_mmdet": 365,
    "detr_resnet50": 480,
    "mask_rcnn_resnet50_dcn_mmdet": 350,
    "mask_rcnn_resnet50_detectron2": 310,
    "mask_rcnn_resnet50_v2_torchvision": 325,
    "mask_rcnn_swin_tiny_mmdet": 560,
    "retinanet_resnet50_mmdet": 320,
    "retinanet_resnet50_v2_torchvision": 430,
    "rtmdet_ins_small_mmdet": 385,
    "rtmdet_large_mmdet": 415,
    "ssd300_vgg16_mmdet": 185,
    "yolact_darknet53": 295,
    "yolact_plus_resnet101": 430,
    "yolact_resnet101": 380,
    "ultralytics_11s_seg": 335,
    "ultralytics_26s": 345,
    "yolov2_darknet19": 120,
}


class Trace(TorchDispatchMode):
    """Counts launches. The meta device has no data, so a shape that depends on it raises."""

    def __init__(self):
        super().__init__()
        self.launches = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.split(".")[0]
        assert name not in (*SYNCS, "lift_fresh"), name
        result = operator(*args, **(kwargs or {}))
        if name == "conv2d":  # As cuDNN gives it.
            result = result.contiguous(memory_format=torch.channels_last)
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        assert all(x.is_meta for x in given + made), f"{name} has a tensor on the host"
        storages = [x.untyped_storage() for x in given]
        is_view = all(any(x.untyped_storage() is s for s in storages) for x in made)
        if "empty" not in name and (name.endswith("_") or not is_view):
            self.launches[name] += 1
        return result

    def launcher(self, kernel):
        def launch(*args, **_):
            assert all(x.is_meta for x in tensors_in(args))
            self.launches[kernel.fn.__name__] += 1

        return launch


def spec_of(name, folder):
    if name.startswith("ultralytics"):
        return resolve(save_pickled(case_entries(name), folder / "best.pt")).spec
    return composite_spec() if name == COMPOSITE else find_model(name).spec


@pytest.mark.parametrize("name", BUDGETS)
def test_a_forward_stays_on_the_device_and_within_its_budget(name, monkeypatch, tmp_path):
    spec, trace = spec_of(name, tmp_path), Trace()
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, _: trace.launcher(kernel))
    network = build_network(spec).to(META)
    for layer in network.modules():
        if isinstance(layer, Layer) and not layer.precise:
            layer.half()
    engine, ops = Engine(network, spec.preprocess, META), install_kernels(network, SelfCheck())
    _, size, canvas, _ = place(spec.preprocess, 480, 640)
    images = torch.empty(8, *canvas, 3, device=META)
    packed = pack(Settings.for_all_classes(spec.thresholds, spec.classes), [size] * 8).to(META)
    with torch.inference_mode(), trace:
        output = engine.forward(images, packed, spec.thresholds.replace(max_detections=100), ops)
    assert output.boxes.shape == (8, 100, 4)
    assert trace.launches["_epilogue"] > 0
    assert trace.launches.total() <= BUDGETS[name], trace.launches


class CountingEngine(Engine):
    """Real batching and real graphs around a forward that only counts its runs."""

    splits_unfilled_batches = True

    def __init__(self, spec):
        super().__init__(Network(spec), spec.preprocess, torch.device("cpu"))
        self.graphs, self.batches, self.replayed = GraphCache(self.device), 0, 0

    def prepare(self, pixels, validation):
        return Input(None, place(self.spec, *pixels.shape[:2]))

    def run(self, inputs, settings):
        runs = []

        def forward(scores):
            runs.append(1)
            return Output(scores.max(), scores[..., None].expand(-1, -1, 4), scores, scores.long())

        key = inputs[0].placement.canvas
        output = self.graphs.run(key, forward, torch.zeros(len(inputs), 1))
        self.batches += 1
        self.replayed += not runs
        return output


@pytest.mark.parametrize("name", ["detr_resnet50", "mask_rcnn_resnet50_detectron2"])
def test_most_batches_of_mixed_photos_replay(name, monkeypatch):
    FakeGpu(monkeypatch)
    spec = find_model(name).spec.replace(classes=80)
    engine = CountingEngine(spec)
    monkeypatch.setattr(pipeline, "build_engine", lambda *_: engine)
    runner = pipeline.Pipeline(ModelParts(name, spec, {}, coco.LABELS), Target())
    black = np.zeros((640, 640, 3), np.uint8)
    frames = (Frame(0, 0, black[:height, :width]) for height, width in photo_sizes(5000))
    batches = runner.batches(frames, Settings.for_all_classes(spec.thresholds, 80), 8)
    assert sum(map(len, batches)) == 5000
    assert engine.replayed >= 0.85 * engine.batches
