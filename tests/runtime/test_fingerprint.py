"""Models are told apart, and a run resumes with the same model whatever else was upgraded."""

import json
import shutil
from dataclasses import replace

import pytest

import objdet
from objdet import ObjdetError, score_folder, specs
from objdet.runtime.fingerprint import fingerprint
from testkit.seeded_models import FIRST_RELEASE_FAMILIES, tiny_detector, tiny_parts
from tests.folders import SAMPLES

# Written by objdet 0.1.0, with transformers 5.27.1 and these options. Never regenerate it.
SAMPLE = SAMPLES / "runs_v1"
OPTIONS = {"min_score": 0.1, "max_detections": 1}


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "sample")


def assert_resumes(model, sample, name):
    for _ in range(2):
        summary = score_folder(model, sample / "photos", sample / f"{name}.jsonl", **OPTIONS)
        assert (summary.scored, summary.resumed) == (0, 1)
    assert (sample / f"{name}.jsonl").read_bytes() == (SAMPLE / f"{name}.jsonl").read_bytes()


def with_config(model, **changes):
    """The model, with its config as another release of transformers would write it."""
    spec = model.parts.spec
    config = json.dumps(json.loads(spec.network.config) | changes, indent=2, sort_keys=True) + "\n"
    parts = replace(model.parts, spec=spec.replace(network=spec.network.replace(config=config)))
    return objdet.Detector(parts, model.requested)


@pytest.fixture
def transformers_model():
    pytest.importorskip("transformers")
    return objdet.load(SAMPLE / "detr.safetensors", backend="torch")


def test_specs_that_differ_only_in_their_class_have_other_fingerprints():
    parts = tiny_parts("yolact_resnet50")
    spec, anchors = parts.spec, parts.spec.network.anchors
    sizes = [kind(height=128, width=128) for kind in (specs.Stretch, specs.Within)]
    networks = [family(anchors=anchors) for family in (specs.SSD, specs.Yolact, specs.YoloV2)]
    variants = [
        spec.replace(network=network, preprocess=spec.preprocess.replace(size=size))
        for network in networks
        for size in sizes
    ]
    assert len({fingerprint(replace(parts, spec=variant)) for variant in variants}) == 6


@pytest.mark.parametrize("name", FIRST_RELEASE_FAMILIES)
def test_a_run_of_the_first_release_resumes(sample, name):
    assert_resumes(tiny_detector(name), sample, name)


def test_a_run_of_the_first_release_refuses_another_model(sample):
    output = sample / "detr_resnet50.jsonl"
    with pytest.raises(ObjdetError, match="another model"):
        score_folder(tiny_detector("yolact_resnet50"), sample / "photos", output, **OPTIONS)


def test_a_transformers_run_of_the_first_release_resumes(sample, transformers_model):
    assert_resumes(transformers_model, sample, "transformers")


def test_it_resumes_from_the_models_folder_too(sample, transformers_model):
    model = objdet.load(f"hf:{SAMPLE / 'detr'}", backend="torch")
    then, now = (json.loads(m.parts.spec.network.config) for m in (transformers_model, model))
    if then.keys() != now.keys():
        pytest.skip("this transformers has other settings than the one that wrote the sample")
    assert model.fingerprint == transformers_model.fingerprint
    assert_resumes(model, sample, "transformers")


def test_it_resumes_after_an_upgrade_of_transformers(sample, transformers_model):
    upgraded = with_config(transformers_model, transformers_version="5.31.0")
    assert_resumes(upgraded, sample, "transformers")


def test_a_transformers_model_is_known_by_the_settings_that_were_chosen(transformers_model):
    model = transformers_model
    later = with_config(model, transformers_version="6.0.0", a_new_setting=None)
    assert later.fingerprint == model.fingerprint
    assert with_config(model, activation_function="gelu").fingerprint != model.fingerprint
    assert with_config(model, encoder_attention_heads=8).fingerprint != model.fingerprint

    spec = model.parts.spec
    config = json.loads(spec.network.config)
    del config["init_xavier_std"], config["backbone_config"]["hidden_act"]
    earlier = spec.replace(network=spec.network.replace(config=json.dumps(config)))
    assert fingerprint(replace(model.parts, spec=earlier)) == model.fingerprint
