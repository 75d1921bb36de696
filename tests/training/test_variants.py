"""The variants of a family that has a loss: each learns, or is refused by name."""

import pytest

from objdet import ObjdetError, specs
from objdet.checkpoints.saved import save_model
from testkit.seeded_models import seeded_parts, tiny_parts
from tests.training.test_families import overfit


def test_a_shallow_retinanet_with_norms_a_border_and_soft_nms_overfits(tmp_path):
    spec, norm = tiny_parts("retinanet_resnet50_mmdet").spec, specs.Norm(kind="group", groups=2)
    network = spec.network.replace(
        backbone=spec.network.backbone.replace(basic=True, norm=norm),
        neck=spec.network.neck.replace(norm=specs.Norm(kind="layer")),
        class_norm=norm,
        box_norm=norm,
    )
    preprocess = spec.preprocess.replace(border=specs.Border(square=True, fill=(114, 114, 114)))
    spec = spec.replace(network=network, preprocess=preprocess, soft_nms=specs.SoftNms())
    save_model(seeded_parts("tiny", spec), start := tmp_path / "start.safetensors")
    assert overfit(start, tmp_path, epochs=50, learning_rate=0.002, image_size=64).box.ap50 > 70


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("rtmdet_ins_tiny_mmdet", "RTMDet-Ins;"),
        ("cascade_mask_rcnn_resnet50_detectron2", "Cascade Mask R-CNN;"),
        ("mask_rcnn_swin_tiny_mmdet", "Mask R-CNN on a Swin backbone"),
    ],
)
def test_a_variant_with_no_loss_is_refused_by_name(name, words, tmp_path):
    save_model(tiny_parts(name), start := tmp_path / "start.safetensors")
    with pytest.raises(ObjdetError, match=f"cannot train {words}"):
        overfit(start, tmp_path, epochs=1)
