"""A stand-in for the Hugging Face Hub, on the loopback interface."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.requests.append((self.path, self.headers["User-Agent"]))
        revision, name = self.path.split("/")[-2:]
        commit = hub.main if revision == "main" else revision
        published = hub.commits.get(commit, {}).get(name)
        body = b"" if hub.status or published is None else hub.spoilt.get(name, published)
        self.send_response(hub.status or (404 if published is None else 200))
        self.send_header("Content-Length", str(len(body)))
        if body:
            algorithm = "sha1" if name.endswith(".json") else hub.algorithm
            self.send_header("ETag", f'"{hashlib.new(algorithm, published).hexdigest()}"')
            self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """Every repository has the same commits. `spoilt` files are sent in place of the true ones."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.spoilt, self.requests = {}, {}, []
        self.main, self.status, self.algorithm = None, None, "sha256"

    def publish(self, files):
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files
        return self.main


@contextmanager
def local_hub(folder):
    """Points huggingface-hub at a new `Hub`, with both caches empty and in `folder`."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setenv("OBJDET_CACHE", str(folder / "cache"))
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
