"""A real local Ray, started once the way `ray=True` starts it."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from PIL import Image

from objdet import ObjdetError, read_image, score_folder
from objdet.scoring.ray_data import RayPredictor
from objdet.scoring.ray_session import ray_session
from testkit.scoring_support import StandIn, make_photos, read_rows
from testkit.seeded_models import tiny_model
from tests.folders import ROOT

pytest.importorskip("ray.data")
ray = pytest.importorskip("ray")
psutil = pytest.importorskip("psutil")

PREDICTING = {"max_detections": 3, "min_score": {"nut": 0.1}, "merge_classes": True}
OPTIONS = {"batch_size": 1, **PREDICTING}


@pytest.fixture(scope="module", autouse=True)
def _session():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 0}')
        before = dict(os.environ), signal.getsignal(signal.SIGTERM)
        with ray_session():
            yield
        assert not ray.is_initialized()
        assert signal.getsignal(signal.SIGTERM) == before[1]
        assert {n: v for n, v in os.environ.items() if "RAY" in n} == {
            n: v for n, v in before[0].items() if "RAY" in n
        }


def scorers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if "_KeyScorer" in command_of(child)]


def command_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def summarised(rows):
    return sorted(
        (
            row["image"],
            row.get("error", ""),
            [round(d["score"], 3) for d in row.get("detections", ())],
        )
        for row in rows
    )


def test_two_workers_give_the_same_rows_though_one_is_killed(tmp_path, monkeypatch):
    from objdet.scoring.journal import Journal

    names = [f"{number:02}.png" for number in range(60)]
    names += [os.fsdecode(b"caf\xe9.png")] if sys.platform == "linux" else []
    photos = make_photos(tmp_path / "photos", *names[:4])
    output, model = tmp_path / "ray.jsonl", tiny_model()
    score_folder(model, photos, output, **OPTIONS)
    make_photos(photos, *names)
    (photos / "broken.jpg").write_bytes(b"")

    killed = []
    append = Journal.append

    def append_then_kill(self, batch):
        append(self, batch)
        if not killed and len(workers := scorers()) == 2:
            busy = max(workers, key=lambda worker: sum(worker.cpu_times()[:2]))
            busy.kill()
            killed.append(len(read_rows(output)))

    monkeypatch.setattr(Journal, "append", append_then_kill)
    summary = score_folder(model, photos, output, ray=True, ray_workers=2, **OPTIONS)
    assert killed and killed[0] < len(names) / 2
    assert (summary.resumed, summary.scored, len(summary.failures)) == (4, len(names) - 4, 1)

    score_folder(model, photos, tmp_path / "alone.jsonl", **OPTIONS)
    assert summarised(read_rows(output)) == summarised(read_rows(tmp_path / "alone.jsonl"))


class Crashing(StandIn):
    requested = SimpleNamespace(device="cpu")

    def predict(self, image):
        os._exit(1)


def test_an_image_that_always_kills_its_worker_ends_the_run(tmp_path):
    photos = make_photos(tmp_path / "photos", "a.png")
    with pytest.raises(ObjdetError, match=r"4 workers died on the images from 'a\.png'"):
        score_folder(Crashing(), photos, None, ray=True, ray_workers=1)


def test_the_command_line_joins_a_cluster(tmp_path):
    photos = make_photos(tmp_path / "photos", "a.png", "b.png")
    tiny_model().save(model := tmp_path / "tiny.safetensors")
    address = ray.get_runtime_context().gcs_address
    line = f"predict {photos} --model {model} --backend torch --ray-address {address}"
    done = subprocess.run([sys.executable, "-m", "objdet", *line.split()], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert [json.loads(row)["image"] for row in done.stdout.splitlines()] == ["a.png", "b.png"]


def test_the_predictor_takes_thresholds_for_classes_and_merges_them(tmp_path):
    photo = make_photos(tmp_path, "a.png") / "a.png"
    options = {"min_score": {"bolt": 0.9, "nut": 0.01}, "merge_classes": True}
    row = json.loads(RayPredictor(tiny_model(), **options)({"path": [photo]})["row"][0])
    assert row == tiny_model().predict(photo, **options).to_dict()
    assert row != tiny_model().predict(photo).to_dict()


def test_the_predictor_fits_map_batches(tmp_path):
    photo = make_photos(tmp_path, "a.png") / "a.png"
    paths = [str(photo), str(tmp_path / "gone.jpg")]
    tiny_model().save(model := tmp_path / "tiny.safetensors")
    scored = ray.data.from_items([{"path": path, "camera": 7} for path in paths]).map_batches(
        RayPredictor,
        fn_constructor_args=(ray.put(tiny_model()),),
        fn_constructor_kwargs=OPTIONS,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    records = sorted(scored.take_all(), key=lambda record: record["path"])
    found, missing = (json.loads(record["row"]) for record in records)
    assert summarised([found]) == summarised([tiny_model().predict(photo, **PREDICTING).to_dict()])
    assert (missing["image"], "error" in missing, records[0]["camera"]) == (paths[1], True, 7)

    predictor = RayPredictor(model, column="image", **OPTIONS)
    for image in (photo.read_bytes(), read_image(photo), Image.open(photo)):
        row = json.loads(predictor({"image": [image]})["row"][0])
        assert (row["image"], len(row["detections"])) == (None, len(found["detections"]))
    with pytest.raises(ObjdetError, match="no column 'image'"):
        predictor({"path": paths})


@pytest.mark.skipif(sys.platform != "linux", reason="reads other processes' sockets")
def test_a_local_ray_stays_on_loopback_and_has_no_api_server():
    children = psutil.Process().children(recursive=True)
    # That process asks the clouds' metadata addresses, whatever the options say.
    assert not [child for child in children if "dashboard/dashboard.py" in command_of(child)]
    hosts = set()
    for process in (psutil.Process(), *children):
        try:
            listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        except psutil.NoSuchProcess:
            continue
        hosts |= {connection.laddr.ip.removeprefix("::ffff:") for connection in listening}
    assert hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts
