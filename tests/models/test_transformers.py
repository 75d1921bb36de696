"""objdet's own forwards for transformers' real-time detectors, and the check on them."""

import logging
import shutil

import pytest
import torch
from torch.nn import functional as F

pytest.importorskip("transformers")

from transformers.models.d_fine import modeling_d_fine

import objdet
from objdet.nn.deformable import PointSampler
from objdet.ops.activations import add_and_activate
from testkit.parity import assert_faithful, assert_same
from testkit.seeded_models import PHOTOS
from testkit.transformers_models import TINY, changed, detections, save_seeded
from tests.runtime.fake_cuda import FakeGpu
from tests.runtime.no_syncs import NoSyncs

PHOTO = PHOTOS["landscape.jpg"]
EXACT = {"device": "cpu", "precision": "fp32", "backend": "torch"}


def loaded_and_checked(peer, folder):
    """The network, once the model has agreed with transformers on a batch."""
    photos = [PHOTO, PHOTOS["portrait.jpg"]]
    model = objdet.load(f"hf:{folder}", **EXACT)
    results = model.predict_many(photos, min_score=0.1, batch_size=2)
    expected = [detections(*peer, photo, 0.1) for photo in photos]
    assert assert_faithful(zip(expected, results, strict=True), 0.1).matched > 20
    return model.pipeline.engine.network


@pytest.mark.parametrize("kind", TINY)
def test_each_family_is_rewritten_and_never_syncs(kind, tmp_path):
    peer = save_seeded(TINY[kind], tmp_path, PHOTO)
    network = loaded_and_checked(peer, tmp_path)
    assert network.rewrite
    assert network.replayable
    images = torch.zeros(network.rewrite.body.example_shapes()[0])
    with torch.inference_mode(), NoSyncs():
        heads = network.heads(images)
        if heads.masks:
            heads.masks(torch.zeros(1, 2, dtype=torch.int64))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for a GPU")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["d_fine", "rf_detr_seg"])
def test_on_cuda_the_whole_forward_is_one_graph(kind, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from objdet.ops.kernels import epilogue, preprocess

    def plain_epilogue(x, bias, residual, activation):
        return add_and_activate(x[:, : len(bias)] + bias[:, None, None], residual, activation)

    # Triton's interpreter is slow.
    monkeypatch.setattr(epilogue, "epilogue", plain_epilogue)
    monkeypatch.setattr(preprocess, "BLOCK", 1 << 15)
    save_seeded(TINY[kind], tmp_path, PHOTO)
    gpu = FakeGpu(monkeypatch)
    with gpu.loading():
        model = objdet.load(f"hf:{tmp_path}", **EXACT)
    reference = objdet.load(f"hf:{tmp_path}", **EXACT)
    pixels = objdet.read_image(PHOTO)[:192, :192]
    images, limits = [pixels, pixels, pixels[::-1]], {"min_score": 0.1, "max_detections": 5}
    assert_same(*([one.predict(x, **limits) for x in images] for one in (reference, model)), 0.1)
    assert (gpu.captures, gpu.replays) == (1, 2)


def test_int8_covers_the_linear_layers_of_a_vision_transformer(tmp_path):
    pytest.importorskip("nncf")
    save_seeded(TINY["rf_detr"], tmp_path, PHOTO)
    (tmp_path / "photos").mkdir()
    shutil.copy(PHOTO, tmp_path / "photos")
    features = []
    for options in (EXACT, {"precision": "int8", "calibration": tmp_path / "photos"}):
        model = objdet.load(f"hf:{tmp_path}", **options)
        body = model.pipeline.engine.network.rewrite.body
        body.register_forward_hook(lambda _, __, outputs: features.append(outputs[0].clone()))
        model.predict(PHOTO)
    exact, rounded = features
    assert (rounded - exact).std() < 0.1 * exact.std()
    constants = [node for node in body.model.get_ops() if node.get_type_name() == "Constant"]
    narrow = [list(node.shape) for node in constants if node.get_element_type().bitwidth == 8]
    # Each of two blocks has four projections and an MLP.
    assert [narrow.count(shape) for shape in ([48, 48], [192, 48], [48, 192])] == [8, 2, 2]


def test_the_scales_and_shifts_of_an_hgnet_may_have_either_sign(tmp_path):
    model, processor = save_seeded(TINY["d_fine"], tmp_path, PHOTO)
    blocks = [module for name, module in model.named_modules() if name.endswith(".lab")]
    blocks = [block for block in blocks if hasattr(block, "scale")]
    with torch.no_grad():
        for index, block in enumerate(blocks):
            block.scale.fill_([0.9, 1.1, -0.8][index % 3])
            block.bias.fill_([0.1, -0.2][index % 2])
    model.save_pretrained(tmp_path)
    assert loaded_and_checked((model, processor), tmp_path).rewrite


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("d_fine", {"normalize_before": True}),
        ("d_fine", {"activation_function": "relu"}),
        ("rt_detr_v2", {"eval_size": 96}),
        ("rf_detr", {"decoder_activation_function": "mish"}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_setting_that_the_rewrite_lacks_is_left_to_transformers(kind, settings, tmp_path):
    peer = save_seeded(changed(TINY[kind], **settings), tmp_path, PHOTO)
    network = loaded_and_checked(peer, tmp_path)
    assert network.rewrite is None
    assert not network.replayable


def test_a_change_in_transformers_is_noticed(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OBJDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(modeling_d_fine.DFineLQE, "forward", lambda _, scores, __: scores)
    peer = save_seeded(TINY["d_fine"], tmp_path, PHOTO)
    with caplog.at_level(logging.INFO, "objdet"):
        assert loaded_and_checked(peer, tmp_path).rewrite is None
    assert "its logits differ" in caplog.text


def test_points_are_sampled_as_by_grid_sample():
    torch.manual_seed(0)
    levels, points, heads = [(5, 7), (1, 3)], [3, 2], 2
    maps = [torch.randn(2, heads * 4, *level) for level in levels]
    places, weights = torch.rand(2, 9, 2, heads, 5) * 1.6 - 0.3, torch.rand(2, 9, heads, 5)
    grids = (2 * places - 1).permute(0, 3, 1, 4, 2).flatten(0, 1).split(points, dim=2)
    samples = [
        F.grid_sample(level.view(2 * heads, 4, *level.shape[2:]), grid, align_corners=False)
        for level, grid in zip(maps, grids, strict=True)
    ]
    expected = torch.einsum("bhcqp,bqhp->bqhc", torch.cat(samples, 3).view(2, 2, 4, 9, 5), weights)

    sample = PointSampler(levels, heads, points)
    values = torch.cat([level.flatten(2).mT for level in maps], dim=1)
    places, weights = places.flatten(3), weights.flatten(2)
    torch.testing.assert_close(sample(values, places, weights), expected.flatten(2))
    places[0, 0] = torch.nan
    assert sample(values, places, weights)[0, 0].isnan().all()
