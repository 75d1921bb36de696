"""Choosing a device."""

import pytest
import torch

import objdet
from objdet.runtime import target
from objdet.runtime.target import Target
from objdet.zoo.manifest import find_model

WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def install_card(monkeypatch):
    def install(capability, builds=WHEEL):
        answers = {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_capability": capability,
            "get_arch_list": builds,
            "get_device_name": "card",
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return install


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (10, 3), (12, 1), (13, 0)])
def test_auto_takes_a_card_that_torch_has_code_for(install_card, capability):
    install_card(capability)
    assert Target().settle().device == "cuda:0"


@pytest.mark.parametrize(
    ("capability", "builds"), [((6, 1), WHEEL), ((7, 0), WHEEL), ((12, 0), ["sm_80", "sm_90"])]
)
def test_auto_takes_the_cpu_otherwise_and_says_why_once(install_card, caplog, capability, builds):
    install_card(capability, builds)
    assert [Target().settle().device for _ in range(2)] == ["cpu"] * 2
    assert caplog.text.count("has no code for the card") == 1
    with pytest.raises(objdet.ObjdetError, match="compute capability"):
        Target("cuda").settle()


@pytest.mark.parametrize(
    ("name", "in_bf16", "in_fp32"),
    [
        ("detr_resnet50", "openvino", "torch"),
        ("rtmdet_tiny_mmdet", "torch", "torch"),
        ("retinanet_resnet50_mmdet", "torch", "torch"),
    ],
)
def test_auto_takes_openvino_only_where_it_pays(name, in_bf16, in_fp32, monkeypatch):
    pytest.importorskip("openvino")
    monkeypatch.setattr(target, "_cpu_precision", lambda: "bf16")
    monkeypatch.setattr(target.onednn, "is_x86", lambda: True)
    spec = find_model(name).spec
    chosen = [Target("cpu", precision).settle(spec).backend for precision in ("auto", "fp32")]
    assert chosen == [in_bf16, in_fp32]
