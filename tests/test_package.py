"""The shape of the package: its imports, its manifest and its reference pages."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import objdet
from objdet.models import build_network

ROOT = Path(__file__).parent.parent
WITHOUT_TORCH = [
    "errors", "paths", "coco", "cache", "specs", "manifest", "textfiles", "labels",
    "options", "batching", "listing",
    "images", "video", "rle", "masks", "drawing", "results", "overlaps", "merging", "tiling",
]  # fmt: skip
# A part may import only those before it.
ORDER = [
    *WITHOUT_TORCH, "ops", "nn", "models", "checkpoints", "runtime", "pipeline", "detector", "zoo",
    "export", "scoring", "cli", "pyinstaller", "__main__",
]  # fmt: skip


def imported_parts(source):
    tree = ast.parse(source.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{start}{alias.name}".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "objdet" and name[1:])


def test_imports_run_one_way():
    for source in (ROOT / "objdet").rglob("*.py"):
        part = source.relative_to(ROOT / "objdet").parts[0].removesuffix(".py")
        if part != "__init__":
            above = set(ORDER[ORDER.index(part) + 1 :]) & set(imported_parts(source))
            assert not above, f"{source} imports {above}"


def test_results_and_the_zoo_need_no_torch():
    program = f"""
import sys, objdet, {", ".join(f"objdet.{module}" for module in WITHOUT_TORCH)}
assert objdet.list_models() and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_public_name_exists_and_is_in_the_reference():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    names = [*objdet.__all__, *(name for name in dir(objdet.Detector) if not name.startswith("_"))]
    for function in (objdet.load, objdet.Detector.predict):
        names += list(inspect.signature(function).parameters)[1:]
    assert [name for name in names if f"`{name}" not in page and f"({name}" not in page] == []
    assert all(getattr(objdet, name) for name in objdet.__all__)


@pytest.mark.parametrize("entry", objdet.list_models(), ids=lambda entry: entry.name)
def test_a_manifest_entry_is_whole(entry):
    assert entry.source.url.startswith("https://")
    assert entry.box_ap or entry.mask_ap
    assert [other.name for other in objdet.list_models()].count(entry.name) == 1
    if entry.spec is not None:
        outputs = {"coco": 80, "coco_from_1": 90, "coco_from_0": 91}
        assert entry.spec.classes == outputs[entry.labels]
        assert build_network(entry.spec).has_masks == (entry.mask_ap is not None)


def test_the_models_page_is_made_from_the_manifest():
    from benchmarks.pages import PAGE, table

    assert table() in PAGE.read_text(encoding="utf-8")
