import pytest

from objdet import CheckpointError
from objdet.checkpoints.naming import name_classes, published_outputs
from objdet.checkpoints.origins import ORIGINS
from objdet.checkpoints.recipe import Recipe, Sources, zoo_spec
from objdet.labels import LabelList
from objdet.results import coco
from objdet.zoo.manifest import find_model


def named(name, outputs, labels, **facts):
    """The names by output, for a zoo model with that many outputs."""
    spec = zoo_spec(name).replace(classes=outputs)
    numbering = ORIGINS[find_model(name).origin].numbering(spec)
    return name_classes(Recipe(spec, Sources.all("a test"), **facts), numbering, labels).names


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("yolact_resnet50", 0, 79),
        ("faster_rcnn_resnet50_torchvision", 0, 89),
        ("detr_resnet50", 1, 90),
    ],
)
def test_cocos_classes_among_published_outputs(name, first, last):
    names = named(
        name, zoo_spec(name).classes, None, coco_outputs=published_outputs(find_model(name))
    )
    assert (names[first], names[last], len(names)) == ("person", "toothbrush", 80)


RETINANET, RCNN = "retinanet_resnet50_torchvision", "faster_rcnn_resnet50_torchvision"


@pytest.mark.parametrize(
    ("name", "outputs", "labels", "expected"),
    [
        (RETINANET, 3, None, {0: "class_0", 1: "class_1", 2: "class_2"}),
        (RETINANET, 91, LabelList(("background", "a")), {1: "a"}),
        (RETINANET, 91, LabelList(("a", "b"), (0, 1)), {0: "a", 1: "b"}),
        (RETINANET, 91, LabelList(("a", "b"), (1, 2)), {1: "a", 2: "b"}),
        (RETINANET, 91, LabelList(("bg", "b"), (0, 1)), {1: "b"}),
        (RETINANET, 4, LabelList(("a", "b"), (0, 3)), {0: "a", 3: "b"}),
        (RCNN, 90, LabelList(("fasteners", "bolt", "nut"), (0, 1, 2)), {0: "bolt", 1: "nut"}),
        (RCNN, 90, LabelList(("a", "b"), (3, 8)), {2: "a", 7: "b"}),
        (RCNN, 2, LabelList(("a", "b"), (0, 1), True), {0: "a", 1: "b"}),
        (RCNN, 2, LabelList(("a", "b"), (5, 9)), {0: "a", 1: "b"}),
        ("detr_resnet50", 91, LabelList(("a", "b"), (1, 2)), {1: "a", 2: "b"}),
        (RETINANET, 1, None, {0: "class_0"}),
        (RETINANET, 3, LabelList(("a", "b")), {1: "a", 2: "b"}),
        (RETINANET, 3, LabelList(("__background__", "a", "b")), {1: "a", 2: "b"}),
        (RETINANET, 3, LabelList(("a", "b", "c")), {0: "a", 1: "b", 2: "c"}),
        (RETINANET, 6, LabelList(("a", "b"), (2, 5)), {2: "a", 5: "b"}),
        (RCNN, 5, LabelList(("a", "b"), (2, 5)), {1: "a", 4: "b"}),
        (RCNN, 2, LabelList(("all", "a", "b"), (0, 1, 2)), {0: "a", 1: "b"}),
        (RCNN, 3, LabelList(("BG", "a", "N/A", "b")), {0: "a", 2: "b"}),
        (RCNN, 90, LabelList(("background", "a")), {0: "a"}),
        ("retinanet_resnet50_mmdet", 2, LabelList(("a", "b", "background")), {0: "a", 1: "b"}),
        ("retinanet_resnet50_mmdet", 2, LabelList(("background", "a")), {0: "background", 1: "a"}),
        ("retinanet_resnet50_mmdet", 80, LabelList(("a", "b")), {0: "a", 1: "b"}),
    ],
)
def test_names_go_to_the_right_outputs(name, outputs, labels, expected):
    assert named(name, outputs, labels) == expected


@pytest.mark.parametrize(
    ("name", "outputs", "labels", "cause"),
    [
        ("retinanet_resnet50_mmdet", 80, LabelList(coco.LABELS[1:]), "79 names"),
        ("yolact_resnet50", 80, LabelList(coco.LABELS[1:]), "79 names"),
        ("yolact_resnet50", 4, LabelList(("a", "b", "c")), "3 names"),
        ("detr_resnet50", 91, LabelList(coco.LABELS), "80 names"),
        (RCNN, 90, LabelList(coco.LABELS), "80 names"),
        (RCNN, 3, LabelList(("background", "a", "b")), "2 names"),
        (RETINANET, 91, LabelList(("a", "b")), "began at 0 or at 1"),
        (RETINANET, 3, LabelList(("a", "b"), (0, 1)), "added 1"),
        (RCNN, 3, LabelList(("all", "a", "b"), (0, 1, 2), False), "added 1"),
        (RCNN, 90, LabelList(("a", "b"), (0, 1), True), "added 1"),
        ("yolact_resnet50", 80, LabelList(("all", "a"), (0, 1), False), "added 1"),
    ],
)
def test_names_that_could_be_shifted_are_refused(name, outputs, labels, cause):
    with pytest.raises(CheckpointError, match=cause):
        named(name, outputs, labels)


@pytest.mark.parametrize("name", [RCNN, "detr_resnet50", "retinanet_resnet50_mmdet"])
def test_an_unused_name_is_left_out_wherever_it_comes_from(name):
    stored = ("a", "N/A", "b")
    assert (
        named(name, 3, None, names=stored) == named(name, 3, LabelList(stored)) == {0: "a", 2: "b"}
    )
    assert named(name, 3, LabelList(("x", "y")), names=stored) == {0: "x", 2: "y"}
    assert named(name, 3, LabelList(("x", "y", "z")), names=stored) == {0: "x", 1: "y", 2: "z"}
    with pytest.raises(CheckpointError, match="labels has no name but 'N/A'"):
        named(name, 3, LabelList(("N/A",) * 3))


def test_a_published_model_takes_a_name_for_each_class_or_for_each_output():
    def detr(names):
        return named("detr_resnet50", 91, LabelList(tuple(names)), coco_outputs=coco.CATEGORY_IDS)

    by_id = dict(zip(coco.CATEGORY_IDS, coco.LABELS, strict=True))
    assert detr(coco.LABELS) == detr(by_id.get(number, "N/A") for number in range(91)) == by_id
    assert detr(["person", *["N/A"] * 79]) == {1: "person"}
    with pytest.raises(CheckpointError, match="classes= to predict"):
        detr(["cat", "dog"])
