"""The transformers adapter against transformers' own processors and post-processing."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import load_file, save_file

pytest.importorskip("transformers")

import transformers

import objdet
from objdet.checkpoints.resolve import resolve
from objdet.models.transformers import build_config
from objdet.nn.foreign import adapt
from objdet.nn.layers import Conv
from objdet.nn.stages import stages_of
from objdet.results import coco
from objdet.runtime.fingerprint import fingerprint
from objdet.zoo.download import cache_path, fetch_repository
from objdet.zoo.manifest import find_model
from testkit.parity import assert_faithful, assert_same
from testkit.seeded_models import PHOTOS
from testkit.transformers_models import SMALL, TINY, detections, save_seeded
from tests.runtime.no_syncs import NoSyncs
from tests.zoo.local_hub import local_hub
from tests.zoo.test_published_weights import published

PHOTO = PHOTOS["landscape.jpg"]
EXACT = {"device": "cpu", "precision": "fp32", "backend": "torch"}


@pytest.mark.parametrize("kind", SMALL)
def test_agrees_with_transformers(kind, tmp_path):
    peer = save_seeded(SMALL[kind], tmp_path, PHOTO)
    photos = [PHOTO, PHOTO, PHOTOS["portrait.jpg"]]
    expected = [detections(*peer, photo, 0.1) for photo in photos]
    # On seeded HGNets, transformers differs from itself this much between convolution kernels.
    touchiness = 4 if kind in ("d_fine", "deimv2", "pp_doclayout_v3") else 1
    backends = ["torch"]
    if kind in ("detr", "yolos", "rt_detr_v2", "d_fine", "lw_detr", "rf_detr_seg"):
        backends.append("auto")
    for backend in backends:
        model = objdet.load(f"hf:{tmp_path}", **{**EXACT, "backend": backend})
        assert model.labels == ("bolt", "nut", "washer")
        results = list(model.predict_many(photos, min_score=0.1, batch_size=2))
        assert assert_faithful(zip(expected, results, strict=True), 0.1, touchiness).matched > 20
        fast = objdet.load(f"hf:{tmp_path}", backend=backend).predict(PHOTO, min_score=0.1)
        assert fast.scores[0] == pytest.approx(results[0].scores[0], abs=0.1 * touchiness)


@pytest.mark.parametrize("kind", ["detr", "rt_detr_v2", "d_fine", "rf_detr"])
def test_the_backbones_that_are_captured_never_sync(kind, tmp_path):
    """With padding, transformers' own modules run each of these."""
    *model, _ = TINY.get(kind, SMALL[kind])
    padded = {**SMALL["rf_detr"][3], "do_pad": True, "pad_size": {"height": 192, "width": 192}}
    save_seeded((*model, padded), tmp_path, PHOTO)
    network = objdet.load(f"hf:{tmp_path}", **EXACT).pipeline.engine.network
    (backbone,) = [stage for stage in stages_of(network).values() if stage.replayable]
    assert not [module for module in backbone.modules() if "BatchNorm" in type(module).__name__]
    images = torch.zeros(backbone.example_shapes()[0])
    with torch.inference_mode(), NoSyncs():
        backbone(images)


def test_the_real_detr_agrees_with_objdets_own():
    adapted, own = (
        published(name, **EXACT) for name in ("hf:facebook/detr-resnet-50", "detr_resnet50")
    )
    assert adapted.labels == coco.LABELS
    assert_same([own.predict(PHOTO, min_score=0.1)], [adapted.predict(PHOTO, min_score=0.1)], 0.1)


def page_with_a_table():
    """A page of prose around a ruled table, and the table's box."""
    page, font = Image.new("RGB", (850, 1100), "white"), ImageFont.load_default(15)
    pen = ImageDraw.Draw(page)
    prose = "The yield of each field was weighed at harvest, and compared with the year before."
    for top in (*range(90, 330, 24), *range(680, 1000, 24)):
        pen.text((110, top), prose, "black", font)
    rows = [("Field", "Area", "Yield", "Change")]
    rows += [(f"North {n}", f"{3 * n + 1}.5", f"{417 * n}", f"+{n}.2%") for n in range(1, 8)]
    for index, row in enumerate(rows):
        for column, cell in enumerate(row):
            pen.text((120 + 170 * column, 386 + 30 * index), cell, "black", font)
    for top in (380, 410, 620):
        pen.line((110, top, 690, top), "black", 2)
    return page, (110, 380, 690, 620)


def test_the_real_table_transformer_agrees_with_transformers(tmp_path):
    name = "microsoft/table-transformer-detection"
    model = published(f"hf:{name}", **EXACT)
    page, table = page_with_a_table()
    page.save(tmp_path / "page.png")
    (found,) = model.predict(tmp_path / "page.png")
    assert found.label == "table"
    assert found.box == pytest.approx(table, abs=30)

    folder = fetch_repository(name)
    peer = (
        transformers.AutoModelForObjectDetection.from_pretrained(folder),
        transformers.AutoImageProcessor.from_pretrained(folder),
    )
    (expected,) = detections(*peer, tmp_path / "page.png", 0.7)
    assert found.box == pytest.approx(expected["box"], abs=0.05)
    assert found.score == pytest.approx(expected["score"], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "kind"), [("rt_detr_v2_resnet18", "rt_detr_v2"), ("rf_detr_seg_nano", "rf_detr_seg")]
)
def test_every_route_to_a_zoo_models_files_gives_one_model(name, kind, tmp_path):
    folder = tmp_path / "published"
    save_seeded(SMALL[kind], folder, PHOTO, [f"LABEL_{n}" for n in range(80)])
    alone = shutil.copy(folder / "model.safetensors", tmp_path / "renamed.safetensors")
    with local_hub(tmp_path) as hub:
        hub.publish({path.name: path.read_bytes() for path in folder.iterdir()})
        found = [resolve(name, weights=alone), resolve(name)]
        assert [parts.labels for parts in found] == [coco.LABELS] * 2
        hub.status = 403
        shutil.rmtree(tmp_path / "hub")
        for weights in (folder, folder / "model.safetensors"):
            found.append(resolve(name, weights=weights, labels=coco.LABELS))
        shutil.copytree(folder, cache_path(find_model(name)).parent)
        found.append(resolve(name))
    assert len({fingerprint(parts) for parts in found}) == 1


@pytest.mark.parametrize(("layers", "names"), [(2, ["bolt"]), (3, coco.LABELS)], ids=range(2))
def test_other_weights_do_not_take_the_published_settings(layers, names, tmp_path):
    model, settings, *processor = SMALL["rf_detr"]
    save_seeded(SMALL["rf_detr"], tmp_path / "published", PHOTO, coco.LABELS)
    other = (model, {**settings, "decoder_layers": layers}, *processor)
    save_seeded(other, tmp_path / "mine", PHOTO, names)
    alone = shutil.copy(tmp_path / "mine" / "model.safetensors", tmp_path)
    with local_hub(tmp_path) as hub:
        hub.publish({path.name: path.read_bytes() for path in (tmp_path / "published").iterdir()})
        with pytest.raises(objdet.CheckpointError, match=r"config\.json that it was trained with"):
            objdet.load("rf_detr_nano", weights=alone)


def test_it_can_be_saved_and_pickled(tmp_path):
    save_seeded(SMALL["rf_detr_seg"], tmp_path, PHOTO)
    model = objdet.load(f"hf:{tmp_path}", **EXACT)
    model.save(tmp_path / "mine.safetensors")
    assert str(tmp_path).encode() not in (tmp_path / "mine.safetensors").read_bytes()
    twins = objdet.load(tmp_path / "mine.safetensors", **EXACT), pickle.loads(pickle.dumps(model))
    assert [twin.predict(PHOTO).to_dict() for twin in twins] == [model.predict(PHOTO).to_dict()] * 2


BY_ID = [dict(zip(coco.CATEGORY_IDS, coco.LABELS, strict=True)).get(n, "N/A") for n in range(91)]
AS_VOC = [{"tv": "tvmonitor", "couch": "sofa"}.get(name, name) for name in coco.LABELS]


@pytest.mark.parametrize(
    ("stored", "labels", "expected"),
    [
        (BY_ID, None, coco.LABELS),
        (AS_VOC, None, coco.LABELS),
        ([f"LABEL_{n}" for n in range(80)], None, tuple(f"class_{n}" for n in range(80))),
        (["N/A", "sofa", "nut"], None, ("sofa", "nut")),
        (["N/A", "sofa", "nut"], ["a", "b"], ("a", "b")),
    ],
)
def test_labels(stored, labels, expected, tmp_path):
    save_seeded(SMALL["conditional_detr"], tmp_path, PHOTO, stored)
    assert objdet.load(f"hf:{tmp_path}", labels=labels, **EXACT).labels == expected


def test_a_faulty_folder_names_its_cause(tmp_path):
    save_seeded(SMALL["rf_detr"], tmp_path, PHOTO)
    with pytest.raises(objdet.ObjdetError, match="cannot run on 120 x 120"):
        objdet.load(f"hf:{tmp_path}", image_size=120)
    tensors = {key: t.clone() for key, t in load_file(tmp_path / "model.safetensors").items()}
    tensors.pop(next(key for key in tensors if key.endswith("mlp.fc1.bias")))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(objdet.CheckpointError, match="lacks the tensor"):
        objdet.load(f"hf:{tmp_path}")
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(objdet.CheckpointError, match=r"no preprocessor_config\.json"):
        objdet.load("rf_detr_nano", weights=tmp_path)
    with pytest.raises(objdet.ObjdetError, match="is not a folder"):
        objdet.load(f"hf:{tmp_path}/absent")


def test_a_second_load_gives_the_same_model_without_importing_transformers(tmp_path):
    save_seeded(TINY["rf_detr_seg"], tmp_path, PHOTO)
    first = objdet.load(f"hf:{tmp_path}", **EXACT).predict(PHOTO, min_score=0.1)
    program = f"""
import json, sys, objdet
result = objdet.load("hf:" + sys.argv[1], **{EXACT}).predict(sys.argv[2], min_score=0.1)
assert "transformers" not in sys.modules
print(json.dumps(result.to_dict()["detections"]))
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path, PHOTO])
    assert assert_faithful([(json.loads(printed), first)], 0.1).matched > 10


def test_a_folder_that_changed_is_read_again(tmp_path):
    def edit(name, **settings):
        path = tmp_path / name
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    name = f"hf:{tmp_path}"
    save_seeded(TINY["d_fine"], tmp_path, PHOTO)
    first, again = resolve(name), resolve(name)
    assert fingerprint(first) == fingerprint(again)
    objdet.load(name, **EXACT).save(tmp_path / "with_tied_tensors.safetensors")
    edit("config.json", id2label=dict(enumerate("abc")))
    assert resolve(name).labels == ("a", "b", "c")
    edit("preprocessor_config.json", size={"height": 64, "width": 96})
    assert resolve(name).spec.preprocess.size.width == 96
    # Two tensors that were equal no longer are.
    tensors = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    for fill in (lambda _: 1, lambda index: index + 1):
        norms = sorted(key for key in tensors if key.endswith("final_layer_norm.weight"))
        for index, key in enumerate(norms):
            tensors[key].fill_(fill(index))
        save_file(tensors, tmp_path / "model.safetensors")
        weights = resolve(name).weights
        found = [int(weights[key][0]) for key in weights if key.endswith("final_layer_norm.weight")]
        assert sorted(found) == [fill(index) for index in range(3)]


def test_a_cache_that_is_damaged_or_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    save_seeded(TINY["d_fine"], tmp_path, PHOTO)
    monkeypatch.setenv("OBJDET_CACHE", str(tmp_path / "cache"))
    expected = objdet.load(f"hf:{tmp_path}", **EXACT).predict(PHOTO).to_dict()
    for path in (tmp_path / "cache" / "transformers").iterdir():
        path.write_text(path.read_text()[:-5])
    assert objdet.load(f"hf:{tmp_path}", **EXACT).predict(PHOTO).to_dict() == expected
    monkeypatch.setenv("OBJDET_CACHE", str(tmp_path / "config.json"))
    assert objdet.load(f"hf:{tmp_path}", **EXACT).predict(PHOTO).to_dict() == expected


def test_code_in_a_folder_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "preprocessor_config.json").write_text("{}")
    with pytest.raises(objdet.CheckpointError, match="custom code"):
        objdet.load(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_kernel_named_in_a_config_is_not_fetched(key):
    config = build_config(json.dumps({"model_type": "yolos", key: "someone/kernel"}))
    assert config._attn_implementation is None


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(objdet.ObjdetError, match="'transformers' extra"):
        objdet.load("dfine_nano")


def test_a_norm_is_not_folded_into_an_output_that_is_also_read_elsewhere():
    class PreActivation(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4).eval()
            self.norm.running_var.fill_(4)

        def forward(self, x):
            x = self.conv(x)
            return self.norm(x) + x

    model, x = PreActivation(), torch.ones(1, 3, 2, 2)
    expected = model(x)
    adapt(model, lambda: model(x), fixed_size=True)
    assert isinstance(model.conv, Conv)
    torch.testing.assert_close(model(x), expected)
