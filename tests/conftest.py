import gc
import os
import sys

# With several workers, each has a core. OpenMP reads this when torch is first imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# Large tensors then take fewer page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import pytest
import torch

# Tests import these libraries directly too, so their usage reports are stopped here.
sys.modules["openvino_telemetry"] = None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# Tracing for ONNX makes millions of objects, which the collector would visit again and again.
gc.set_threshold(100_000)

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OBJDET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
