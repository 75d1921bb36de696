import hashlib
import pickle
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from objdet import DownloadError
from objdet.zoo import download, verification, web
from objdet.zoo.manifest import Checksum, WebFile, find_model
from tests.zoo.test_published_weights import published

WEIGHTS = pickle.dumps({"model": bytes(range(256)) * 5000}, protocol=4)
HTML = b"<!DOCTYPE html><html>Please sign in</html>"


class Handler(BaseHTTPRequestHandler):
    """Plays the server's `script`, one item a download; the last item repeats."""

    def do_GET(self):
        script = self.server.script
        action = script.pop(0) if len(script) > 1 else script[0]
        body = self.answer(action)
        if action == "stall":
            self.server.finished.wait(10)
            return
        if action == "slow":
            time.sleep(0.5)
        self.wfile.write(body[:1000] if action == "cut" else body)

    def answer(self, action):
        self.server.requests.append(self.path)
        body = action if isinstance(action, bytes) else WEIGHTS
        self.send_response(action if isinstance(action, int) else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("OBJDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(web, "RETRY_DELAYS", (0.0, 0.0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.finished = [WEIGHTS], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # Clients hang up on purpose.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


def entry_at(url, algorithm="sha256"):
    digest = algorithm and hashlib.new(algorithm, WEIGHTS).hexdigest()[:8]
    return find_model("yolov2_darknet19").replace(
        source=WebFile(url=f"{url}/weights.pth"),
        checksum=algorithm and Checksum(algorithm=algorithm, digest=digest),
    )


def kept_files(tmp_path):
    return [path.name for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"]


def fetch_elsewhere(entry):
    code = (
        "import sys\nfrom objdet.zoo.download import *\n"
        "print(fetch(ModelEntry.model_validate_json(sys.argv[1])))"
    )
    return subprocess.Popen(
        [sys.executable, "-c", code, entry.model_dump_json()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("algorithm", ["sha256", "md5", None])
def test_a_file_is_downloaded_once(server, tmp_path, capsys, monkeypatch, algorithm):
    entry = entry_at(server.url, algorithm)
    assert download.cached(entry) is None
    path = download.fetch(entry)
    # This layout is a promise to later releases.
    assert path == tmp_path / "cache/weights/yolov2_darknet19/weights.pth"
    assert path.read_bytes() == WEIGHTS
    monkeypatch.delattr(verification, "file_digest")
    assert download.fetch(entry) == download.cached(entry) == path
    assert len(server.requests) == 1
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("trouble", ["cut", 503, "stall"])
def test_passing_trouble_is_retried(server, monkeypatch, trouble):
    if trouble == "stall":
        monkeypatch.setattr(web, "TIMEOUTS", (5.0, 1.0))
    server.script = [trouble, WEIGHTS]
    assert download.fetch(entry_at(server.url)).read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    ("action", "algorithm", "cause", "attempts"),
    [
        ("cut", None, "connection was cut", 3),
        (WEIGHTS[:-1] + b"?", "sha256", "sha256 checksum", 1),
        (WEIGHTS[:-1] + b"?", "md5", "md5 checksum", 1),
        (HTML, "sha256", "HTML", 1),
        (HTML, None, "HTML", 1),
        (b"quota exceeded", None, "not a checkpoint", 1),
        (b"", None, "empty", 1),
        (404, None, "HTTP 404", 1),
        (500, None, "HTTP 500", 3),
    ],
    ids=range(9),
)
def test_a_failure_says_what_to_do_and_leaves_nothing(
    server, tmp_path, action, algorithm, cause, attempts
):
    server.script = [action]
    entry = entry_at(server.url, algorithm)
    with pytest.raises(DownloadError, match=cause) as caught:
        download.fetch(entry)
    assert entry.source.url in str(caught.value)
    assert "weights=" in str(caught.value)
    assert "\n" not in str(caught.value)
    assert len(server.requests) == attempts
    assert kept_files(tmp_path) == []


def test_a_refused_connection(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(DownloadError, match="connection failed"):
            download.fetch(entry_at(f"http://127.0.0.1:{deaf.getsockname()[1]}"))


def test_a_cache_that_cannot_be_written(server, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    with pytest.raises(DownloadError, match="cannot write the cache"):
        download.fetch(entry_at(server.url))


def test_two_processes_share_one_download(server, tmp_path):
    server.script = ["slow"]
    entry = entry_at(server.url)
    outputs = [process.communicate() for process in [fetch_elsewhere(entry) for _ in range(2)]]
    assert [output.strip() for output, _ in outputs] == [str(download.cache_path(entry))] * 2
    assert download.cache_path(entry).read_bytes() == WEIGHTS
    assert len(server.requests) == 1


def test_a_killed_download_is_cleared_away(server, tmp_path):
    server.script = ["stall", WEIGHTS]
    entry = entry_at(server.url)
    with fetch_elsewhere(entry) as process:
        while not kept_files(tmp_path) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert kept_files(tmp_path)
    assert download.cached(entry) is None
    assert download.fetch(entry).read_bytes() == WEIGHTS
    assert kept_files(tmp_path) == ["weights.pth"]


@pytest.mark.parametrize(
    ("action", "outcome"),
    [(404, DownloadError), (WEIGHTS[:-1] + b"?", DownloadError), (HTML, DownloadError)]
    + [(action, pytest.skip.Exception) for action in (403, 503, "cut")],
    ids=range(6),
)
def test_only_a_server_out_of_reach_skips_the_published_tests(server, monkeypatch, action, outcome):
    server.script = [action]
    monkeypatch.setattr("objdet.load", download.fetch)
    with pytest.raises((DownloadError, pytest.skip.Exception)) as caught:
        published(entry_at(server.url))
    assert caught.type is outcome
