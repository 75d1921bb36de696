"""The hook's contents. A whole build takes minutes."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import objdet
from objdet.pyinstaller import hook_dirs


def test_the_hook_has_the_manifest_and_every_extra_that_is_imported_by_name(monkeypatch):
    helpers = SimpleNamespace(collect_data_files=lambda _: [], collect_submodules=lambda _: [])
    monkeypatch.setitem(sys.modules, "PyInstaller.utils.hooks", helpers)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: True)
    hook = runpy.run_path(str(Path(*hook_dirs(), "hook-objdet.py")))

    ((manifest, place),) = hook["datas"]
    assert "detr_resnet50" in Path(manifest).read_text(encoding="utf-8")
    assert place == "objdet"
    sources = [p.read_text(encoding="utf-8") for p in Path(objdet.__file__).parent.rglob("*.py")]
    named = set(re.findall(r'import_(?:extra|quietly)\(\s*"([\w.]+)"', "".join(sources)))
    assert named - set(hook["hiddenimports"]) == {"ray", "ray.data"}
