"""The shape of the package: its imports, its manifest and its reference pages."""

import ast
import inspect
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

import objdet
from objdet.models import build_network
from tests.folders import ROOT

WITHOUT_TORCH = [
    "errors", "files", "specs", "zoo", "options", "images", "video", "results", "labels", "tiling",
    "datasets",
]  # fmt: skip
# A part may import only those before it.
ORDER = [
    *WITHOUT_TORCH, "ops", "nn", "models", "checkpoints", "runtime", "detector", "export",
    "scoring", "evaluation", "training", "cli", "pyinstaller", "__main__",
]  # fmt: skip


def imported_modules(source):
    tree = ast.parse(source.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{start}{alias.name}" for alias in node.names)


def module_name(source):
    return ".".join(source.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_imports_run_one_way():
    for source in (ROOT / "objdet").rglob("*.py"):
        part = source.relative_to(ROOT / "objdet").parts[0].removesuffix(".py")
        if part != "__init__":
            names = [name.split(".") for name in imported_modules(source)]
            parts = {name[1] for name in names if name[0] == "objdet" and name[1:]}
            above = parts & set(ORDER[ORDER.index(part) + 1 :])
            assert not above, f"{source} imports {above}"


def test_no_imports_run_in_a_circle():
    sources = {module_name(source): source for source in (ROOT / "objdet").rglob("*.py")}
    graph = {
        module: {
            name if name in sources else name.rpartition(".")[0]
            for name in imported_modules(source)
        }
        for module, source in sources.items()
    }
    assert set(sources) <= set(TopologicalSorter(graph).static_order())


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("objdet", ["tests", "testkit", "benchmarks"]),
        ("testkit", ["tests", "benchmarks"]),
        ("tests", ["benchmarks"]),
        ("benchmarks", ["tests"]),
    ],
)
def test_folders_keep_to_themselves(folder, forbidden):
    for source in (ROOT / folder).rglob("*.py"):
        assert not {name.split(".")[0] for name in imported_modules(source)} & set(forbidden), (
            source
        )


def test_results_and_the_zoo_need_no_torch():
    sources = [path for part in WITHOUT_TORCH for path in (ROOT / "objdet").glob(f"{part}/*.py")]
    modules = [module_name(source) for source in sources if source.parent.name != "video"]
    program = f"""
import sys, objdet, objdet.labels, objdet.options, objdet.video, {", ".join(modules)}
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


def test_the_models_page_gives_each_models_published_ap():
    lines = (ROOT / "docs" / "models.md").read_text(encoding="utf-8").splitlines()
    for entry in objdet.list_models():
        (row,) = [line for line in lines if line.startswith(f"| [`{entry.name}`]")]
        assert all(f" {ap:.1f} |" in row for ap in (entry.box_ap, entry.mask_ap) if ap)


def test_the_documented_submodules_follow_a_bare_import():
    program = """
import objdet
assert objdet.export.export_onnx and objdet.scoring.ray_data.RayPredictor
assert objdet.video.VideoWriter
"""
    subprocess.run([sys.executable, "-c", program], check=True)
