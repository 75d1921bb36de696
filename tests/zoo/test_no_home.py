"""A user with no home folder, as in a container that runs under an arbitrary id."""

import os
import tempfile
from pathlib import Path

import pytest
from huggingface_hub import constants

from objdet import ObjdetError
from objdet.files.cache import cache_dir
from objdet.files.paths import expand_home
from objdet.zoo import download
from tests.zoo.local_hub import local_hub
from tests.zoo.test_hub import FILES, NANO, contents

pwd = pytest.importorskip("pwd")


@pytest.fixture(autouse=True)
def _no_home(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "OBJDET_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def test_downloads_go_to_a_private_temporary_folder(tmp_path, monkeypatch):
    with local_hub(tmp_path) as hub, monkeypatch.context() as patch:
        patch.delenv("OBJDET_CACHE")
        patch.setattr(constants, "HF_HUB_CACHE", "~/.cache/huggingface/hub")
        hub.publish(FILES)
        assert contents(download.fetch(NANO)) == FILES
        assert download.cached(NANO).is_relative_to(cache_dir())
        assert list(tmp_path.iterdir()) == [cache_dir()]
        assert cache_dir().stat().st_mode & 0o077 == 0


def test_another_users_folder_is_not_trusted(monkeypatch):
    someone_else = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: someone_else)
    with pytest.raises(ObjdetError, match="set OBJDET_CACHE"):
        cache_dir()


def test_a_tilde_that_cannot_be_expanded():
    with pytest.raises(ObjdetError, match="no home folder"):
        expand_home("~/photos")
    assert expand_home("~$photo.jpg") == Path("~$photo.jpg")
    assert expand_home("./~/photo.jpg") == Path("~/photo.jpg")
