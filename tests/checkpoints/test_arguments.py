import pytest

from objdet import ObjdetError
from objdet.checkpoints.resolve import resolve
from objdet.zoo import download


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("yolact_resnet10", {}, "nearest names are yolact_resnet101"),
        ("output/model_final.pth", {}, "No such file"),
        ("https://example.invalid/a.pth", {}, "never fetches"),
        (None, {}, "must be a path"),
        ("a.pth", {"weights": "b.pth"}, "goes with a zoo name"),
        ("yolact_resnet50", {"config": "a.yaml"}, "pass the checkpoint's path"),
        ("a.pth", {"config": 3}, "a path, a dict"),
        ("a.pth", {"config": "{min_size: 600}"}, "not valid JSON"),
        ("yolact_resnet50", {"labels": ["cat"]}, "80 classes"),
        ("ssd300_vgg16_mmdet", {"image_size": 512}, "SSD300"),
        *(
            ("yolact_resnet50", {"image_size": size}, "image_size")
            for size in (0, 10**6, 1.5, (5, 5))
        ),
    ],
)
def test_bad_arguments_fail_before_any_download(monkeypatch, model, options, cause):
    monkeypatch.delattr(download, "fetch")
    with pytest.raises(ObjdetError, match=cause):
        resolve(model, **options)
