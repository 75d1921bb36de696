"""Loading, then forking, as `gunicorn --preload`, `multiprocessing` and a DataLoader do."""

import subprocess
import sys

import numpy as np
import pytest

from testkit.seeded_models import PHOTOS, tiny_detector

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forking is Linux's way")

# A child that hangs is ended by its alarm.
SETUP = """
import gc, os, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch, objdet

path, backend, photo = sys.argv[1:]
torch.set_num_threads(2)
signal.signal(signal.SIGUSR1, lambda *_: None)
load = lambda: objdet.load(path, device="cpu", precision="fp32", backend=backend)
expected = np.load(path + ".npy")

def check(model):
    np.testing.assert_allclose(model.predict(photo).boxes, expected, atol=0.05)

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    signal.raise_signal(signal.SIGUSR1)
"""

ANY_TIME = """
model = load()
in_child(lambda: check(model))
check(model)
in_child(lambda: (check(model), in_child(lambda: check(model))))

stop = threading.Event()
def serve():
    while not stop.is_set():
        check(model)
with ThreadPoolExecutor() as pool:
    servers = [pool.submit(serve) for _ in range(2)]
    try:
        for _ in range(3):
            in_child(lambda: (check(model), os._exit(0)))
    finally:
        stop.set()
for server in servers:
    server.result()

del model
gc.collect()
in_child(lambda: check(load()))
"""

BESIDE_THE_APPLICATIONS_OPENVINO = """
model = load()
check(model)
import openvino
core = openvino.Core()
core.get_property("CPU", "FULL_DEVICE_NAME")
in_child(lambda: (check(model), check(load()), os._exit(0)))
check(model)
assert not core.get_property("FORCE_TBB_TERMINATE")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path, photo = tmp_path_factory.mktemp("fork") / "tiny.safetensors", PHOTOS["landscape.jpg"]
    model = tiny_detector("mask_rcnn_resnet50_mmdet")
    model.save(path)
    np.save(f"{path}.npy", model.predict(photo).boxes)

    def run(program, backend):
        if backend == "openvino":
            pytest.importorskip("openvino")
        command = [sys.executable, "-c", SETUP + program, path, backend, photo]
        subprocess.run(command, check=True, timeout=300)

    return run


@pytest.mark.parametrize("backend", ["torch", "openvino"])
def test_a_child_predicts_whenever_it_was_forked(run, backend):
    run(ANY_TIME, backend)


def test_a_child_predicts_though_the_application_uses_openvino_too(run):
    run(BESIDE_THE_APPLICATIONS_OPENVINO, "openvino")
