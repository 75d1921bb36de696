import pytest

from objdet import ObjdetError
from objdet.checkpoints.recipe import zoo_spec
from objdet.checkpoints.resizing import with_image_size


def test_image_size_moves_the_input_and_not_the_anchors():
    for name in ("yolact_resnet50", "yolov2_darknet19", "retinanet_resnet50_mmdet"):
        assert with_image_size(zoo_spec(name), 400).network == zoo_spec(name).network
    size = with_image_size(zoo_spec("detr_resnet50"), 600).preprocess.size
    assert (size.shorter, size.longer) == (600, 1000)
    ssd = zoo_spec("ssd300_vgg16_mmdet")
    assert with_image_size(ssd, 300) == ssd
    with pytest.raises(ObjdetError, match="SSD300"):
        with_image_size(ssd, 512)
