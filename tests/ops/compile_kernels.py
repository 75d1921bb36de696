"""Compile every kernel for some compute capabilities, with no GPU, and print their names.

The real launchers run, so the signatures and options compiled are those that a GPU would get.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from objdet import specs
from objdet.ops.kernels import KERNELS
from objdet.ops.kernels.deform import deformed_patches
from objdet.ops.kernels.epilogue import epilogue
from objdet.ops.kernels.preprocess import plan_resize, preprocess
from objdet.ops.resize import Normaliser
from tests.ops import kernel_cases as cases

LAUNCH = triton.JITFunction.run


def compile_instead_of_launching(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
        )
    )

    def build(kernel, *arguments, **options):
        compiled = LAUNCH(kernel, *arguments, **{**options, "warmup": True})
        assert compiled.asm["cubin"]
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        if compiled.name == "_nms":
            assert "div.rn.f32" in compiled.asm["ptx"]
            assert "fma.rn.f32" not in compiled.asm["ptx"]
        print(f"{compiled.name}:{capability}")

    triton.JITFunction.run = build


def launch_each_kernel():
    threshold = torch.tensor(0.5)
    KERNELS.select(torch.zeros(2, 500, 80).half(), torch.zeros(80), 100)
    KERNELS.select(torch.zeros(1, 500, 1).bfloat16(), torch.zeros(1), 100)
    KERNELS.select_per_class(torch.zeros(1, 500, 81)[..., :80], torch.zeros(80), 100)
    for name in ["yolov2_darknet19", "ssd300_vgg16_mmdet", "proposals", "distances_16"]:
        KERNELS.decode(*cases.decoding(name))
    for fast in (False, True):
        KERNELS.nms(cases.crowd(0), threshold, 100, fast)
    for method in ("linear", "gaussian"):
        crowd = cases.crowd(0)
        KERNELS.soft_nms(crowd, crowd.scores, threshold, specs.SoftNms(method=method), 100)
    maps, boxes = cases.pooling(channels=256)
    for dtype, sampling_ratio in [(torch.float16, 0), (torch.bfloat16, 2)]:
        pooler = specs.Pooler(sampling_ratio=sampling_ratio, aligned=not sampling_ratio)
        KERNELS.roi_align([level.to(dtype) for level in maps], boxes, pooler, 4)
    x = torch.zeros(1, 64, 8, 8).half()
    epilogue(x, x[0, :, 0, 0].clone(), x, "relu")
    epilogue(x.float(), torch.zeros(61), None, "silu")
    epilogue(x, x[0, :, 0, 0].clone(), None, "gelu")
    deformed_patches(x, x[:, :27], 1, 1)
    image, out = torch.zeros(8, 8, 3, dtype=torch.uint8), torch.zeros(4, 4, 3)
    for filter in ("float", "opencv", "pillow"):
        normaliser = Normaliser(specs.Preprocess(size=None, filter=filter, channels="bgr"))
        preprocess(image, plan_resize((8, 8), (3, 4), filter), (0, 0), normaliser, out)


if __name__ == "__main__":
    for capability in sys.argv[1:]:
        compile_instead_of_launching(int(capability))
        launch_each_kernel()
