"""What a run leaves, what it refuses, and that stopping it loses nothing."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from PIL import Image

import objdet
from objdet import ObjdetError, cli
from objdet.checkpoints.saved import save_model
from testkit.scoring_support import snapshot
from testkit.seeded_models import tiny_parts
from tests.folders import ROOT


def record(folder):
    return json.loads((folder / "training.json").read_text())


def test_it_keeps_the_best_model_with_its_names_threshold_and_size(train, shapes, tmp_path):
    save_model(tiny_parts("retinanet_resnet50_mmdet"), tmp_path / "start.safetensors")
    model = train(model=tmp_path / "start.safetensors", epochs=30, learning_rate=0.002)
    run = tmp_path / "run"
    saved = objdet.load(run / "model.safetensors", device="cpu", backend="torch")
    assert saved.fingerprint == model.fingerprint
    assert saved.labels == ("triangle", "disc")
    assert saved.parts.spec.preprocess.size.shorter == 64
    report, history = objdet.evaluate(saved, shapes), record(run)["history"]
    assert [point["epoch"] for point in history] == [10, 20, 30]
    assert report.box.ap == max(point["box_ap"] for point in history) > 0
    assert saved.thresholds.min_score == report.best_min_score
    assert all(Image.open(run / name).width > 1000 for name in ("curves.png", "predictions.jpg"))
    assert not (run / "resume.pt").exists()

    # Training that only does harm leaves the model as it was.
    harmed = train(model=run / "model.safetensors", output=tmp_path / "more", learning_rate=2.0)
    assert harmed.fingerprint == model.fingerprint
    assert [point["step"] for point in record(tmp_path / "more")["history"]] == [0, 2]


def test_a_seed_gives_the_same_model_whatever_the_callers_state(train):
    first = train().fingerprint
    before = torch.manual_seed(5).get_state()
    with torch.inference_mode():
        assert train(overwrite=True).fingerprint == first
    assert torch.equal(torch.get_rng_state(), before)
    assert train(overwrite=True, seed=1).fingerprint != first


def test_a_run_in_minutes_ends_with_a_model(train, tmp_path):
    assert train(epochs=None, minutes=0.01, image_size=None).labels == ("triangle", "disc")
    assert record(tmp_path / "run")["finished"]


def test_a_finished_run_is_never_overwritten_unasked(train, shapes, tmp_path):
    first, run = train(), tmp_path / "run"
    before = snapshot(run)
    assert train().fingerprint == first.fingerprint
    with pytest.raises(ObjdetError, match=r"differs in epochs, seed; .*overwrite"):
        train(epochs=2, seed=1)
    with pytest.raises(ObjdetError, match="also an input"):
        train(model=run / "model.safetensors", overwrite=True)
    labels = shapes / "train" / "_annotations.coco.json"
    labels.write_text(labels.read_text().replace('"category_id": 1', '"category_id": 2', 1))
    with pytest.raises(ObjdetError, match="differs in dataset"):
        train()
    assert snapshot(run) == before
    (run / "training.json").unlink()
    with pytest.raises(ObjdetError, match="not from a training run"):
        train()


@pytest.mark.parametrize("split", ["train", "valid"])
def test_a_broken_image_is_found_before_anything_is_discarded(split, train, shapes, tmp_path):
    train()
    before, image = snapshot(tmp_path / "run"), shapes / split / "1.png"
    image.write_bytes(image.read_bytes()[:2000])
    with pytest.raises(objdet.ImageError, match=r"1\.png"):
        train(overwrite=True)
    assert snapshot(tmp_path / "run") == before


def test_a_run_inside_its_dataset_does_not_change_it(train, shapes):
    assert train(output=shapes / "run").fingerprint == train(output=shapes / "run").fingerprint


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("minutes", 0),
        ("minutes", float("nan")),
        ("epochs", 1.5),
        ("learning_rate", -1),
        ("seed", -1),
    ],
)
def test_bad_numbers_are_refused(name, value, train, tmp_path):
    with pytest.raises(ObjdetError, match=f"{name} must be"):
        train(**{name: value})
    assert not (tmp_path / "run").exists()


def test_a_loss_that_is_not_finite_stops_the_run_and_a_mended_command_starts_anew(train, tmp_path):
    parts = tiny_parts("detr_resnet50")
    weights = {key: tensor * 1e8 for key, tensor in parts.weights.items()}
    save_model(replace(parts, weights=weights), tmp_path / "wild.safetensors")
    with pytest.raises(ObjdetError, match=r"loss \(class.* not finite on .*\.png.*learning_rate"):
        train(model=tmp_path / "wild.safetensors")
    assert train().labels


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_and_a_kill_both_resume_to_the_same_model(tiny_detr, shapes, tmp_path, capsys):
    def arguments(output):
        options = f"--epochs 40 --image-size 64 --device cpu --output {output}"
        return ["train", str(shapes), "--model", str(tiny_detr), *options.split()]

    def stop(how):
        """As soon as the state is saved anew."""
        before = state.exists() and state.stat().st_ino
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "objdet", *arguments("stopped")]
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as child:
            while child.poll() is None and (not state.exists() or state.stat().st_ino == before):
                time.sleep(0.005)
            child.send_signal(how)
            return child.communicate()[1], child.returncode

    state = tmp_path / "stopped" / "resume.pt"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        # The command line changes this for its process, which here is the tests'.
        patch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
        messages, status = stop(signal.SIGINT)
        assert status == 130 and "resumes" in messages and "Traceback" not in messages
        messages, status = stop(signal.SIGKILL)
        assert status == -signal.SIGKILL and "Resuming at step" in messages
        assert cli.run(arguments("stopped")) == cli.run(arguments("unbroken")) == 0
    assert capsys.readouterr().out == "stopped/model.safetensors\nunbroken/model.safetensors\n"
    stopped, unbroken = tmp_path / "stopped", tmp_path / "unbroken"
    assert (stopped / "model.safetensors").read_bytes() == (
        unbroken / "model.safetensors"
    ).read_bytes()
    assert record(stopped)["losses"] == record(unbroken)["losses"]
