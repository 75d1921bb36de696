"""Downloads from the Hub, and what is used from its cache."""

import hashlib
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import save

from objdet import DownloadError, list_models
from objdet.errors import UnreachableError
from objdet.zoo import download
from objdet.zoo.manifest import Checksum, HubFile, find_model
from tests.zoo.local_hub import local_hub

WEIGHTS, NEWER = (save({"weight": np.full(500, value)}) for value in (1, 2))
SETTINGS = {"config.json": b'{"a": 1}', "preprocessor_config.json": b'{"b": 2}'}
FILES = {**SETTINGS, "model.safetensors": WEIGHTS}
HTML = b"<!DOCTYPE html><html>Please sign in</html>"
NANO = find_model("dfine_nano")
FETCHES = {
    "zoo": lambda: download.fetch(NANO),
    "hf": lambda: download.fetch_repository(NANO.source.repo),
}


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path) as hub:
        hub.publish(FILES)
        yield hub


def pinned(commit):
    return find_model("detr_resnet50").replace(
        source=HubFile(repo="owner/model", filename="model.safetensors", revision=commit),
        checksum=Checksum(algorithm="sha256", digest=hashlib.sha256(WEIGHTS).hexdigest()),
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_checksum_on_the_hub_goes_with_a_commit():
    entries = [e for e in list_models() if isinstance(e.source, HubFile) and e.checksum]
    assert entries
    assert all(len(entry.source.revision) == 40 for entry in entries)


@pytest.mark.parametrize("route", FETCHES)
def test_files_come_without_telemetry_and_only_once(hub, monkeypatch, route):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    folder = FETCHES[route]()
    assert contents(folder) == FILES
    assert not constants.HF_HUB_DISABLE_TELEMETRY
    assert not any("torch" in agent or "agent" in agent for _, agent in hub.requests)
    hub.requests.clear()
    assert FETCHES[route]() == folder
    assert hub.requests == []


def test_finding_a_cached_file_imports_no_http_library(hub):
    path = download.fetch(entry := pinned(hub.main))
    code = (
        "import sys\nfrom objdet.zoo.download import *\n"
        "print(fetch(ModelEntry.model_validate_json(sys.argv[1])))\n"
        "print({'torch', 'requests', 'huggingface_hub.file_download'} & set(sys.modules))"
    )
    environment = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", code, entry.model_dump_json()]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.splitlines() == [str(path), "set()"]


@pytest.mark.parametrize("route", FETCHES)
@pytest.mark.parametrize(
    ("name", "sent", "algorithm", "cause"),
    [
        ("model.safetensors", HTML, "sha256", "HTML"),
        ("model.safetensors", NEWER, "sha256", "checksum"),
        ("model.safetensors", WEIGHTS[:-9], "md5", "cut short"),
        ("config.json", HTML, "sha256", "not JSON"),
        ("preprocessor_config.json", b'{"b"', "sha256", "not JSON"),
    ],
    ids=range(5),
)
def test_a_bad_file_does_not_stay(hub, tmp_path, route, name, sent, algorithm, cause):
    hub.spoilt, hub.algorithm = {name: sent}, algorithm
    with pytest.raises(DownloadError, match=cause) as caught:
        FETCHES[route]()
    assert not isinstance(caught.value, UnreachableError)
    assert sent not in [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    hub.spoilt = {}
    assert contents(FETCHES[route]()) == FILES


@pytest.mark.parametrize("name", FILES)
def test_an_error_page_that_was_already_cached_is_replaced(hub, name):
    hub.spoilt = {name: HTML}
    for file in FILES:
        hf_hub_download(NANO.source.repo, file)
    hub.spoilt = {}
    assert download.cached(NANO) is None
    assert contents(download.fetch(NANO)) == FILES


def test_a_repository_without_safetensors(hub):
    hub.publish(files := {**SETTINGS, "pytorch_model.bin": b"\x80\x02}q\0."})
    assert contents(download.fetch_repository("owner/model")) == files


@pytest.mark.parametrize(
    ("status", "cause"),
    [(403, "HTTP 403 Forbidden"), (404, "HTTP 404 Not Found"), (401, "needs HF_TOKEN")],
)
def test_a_refusal_is_one_short_line(hub, status, cause):
    hub.status = status
    entry = find_model("yolact_resnet101")
    with pytest.raises(DownloadError) as caught:
        download.fetch(entry)
    assert isinstance(caught.value, UnreachableError) == (status == 403)
    assert f"{cause})" in str(caught.value)
    assert entry.source.url in str(caught.value)
    assert len(str(caught.value).replace(entry.source.url, "")) < 150


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UnreachableError, match="HF_HUB_OFFLINE"):
        download.fetch(NANO)


def test_a_pinned_model_ignores_later_commits(hub):
    entry = pinned(hub.main)
    hub.publish({"model.safetensors": NEWER})
    hf_hub_download("owner/model", "model.safetensors")
    assert download.cached(entry) is None
    assert download.fetch(entry).read_bytes() == WEIGHTS


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("weights", [WEIGHTS, NEWER], ids=["same", "other"])
def test_another_commit_serves_only_with_the_pinned_bytes(
    hub, tmp_path, monkeypatch, weights, links
):
    entry = pinned(hub.main)
    hub.publish({"model.safetensors": weights})
    hf_hub_download("owner/model", "model.safetensors")
    copy = shutil.copytree(tmp_path / "hub", tmp_path / "copy", symlinks=links)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(copy))
    assert (download.cached(entry) is not None) == (weights == WEIGHTS)


def test_a_whole_snapshot_outlives_a_move_of_the_branch(hub, caplog):
    whole = download.fetch(NANO)
    hub.publish({**FILES, "model.safetensors": NEWER})
    hf_hub_download(NANO.source.repo, "config.json")
    hub.requests.clear()
    assert download.fetch(NANO) == whole
    assert hub.requests == []

    hub.status = 403
    assert FETCHES["hf"]() == whole
    assert whole.name in caplog.text
    hub.status = None
    assert contents(FETCHES["hf"]())["model.safetensors"] == NEWER


def test_files_put_in_the_cache_by_hand(hub):
    path = download.cache_path(NANO)
    path.parent.mkdir(parents=True)
    path.write_bytes(WEIGHTS)
    hub.status = 403
    with pytest.raises(DownloadError) as caught:
        download.fetch(NANO)
    assert all(part in str(caught.value) for part in (*NANO.urls[1:], str(path.parent)))

    hub.status = None
    assert contents(download.fetch(NANO)) == FILES
    assert not any(url.endswith(".safetensors") for url, _ in hub.requests)
    hub.status = 403
    assert download.fetch(NANO) == path.parent
