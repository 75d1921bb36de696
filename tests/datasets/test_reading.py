import json

import numpy as np
import pytest
from PIL import Image

from objdet import ObjdetError
from objdet.datasets import list_splits, read_dataset
from tests.datasets import layouts
from tests.datasets.layouts import NAMES, VAL, write, write_json

EXPECTED = {
    name: [(NAMES[class_id], list(box)) for class_id, box in objects if box[0] != box[2]]
    for name, objects in VAL.items()
}


def objects_of(dataset):
    return {
        sample.path.name: [
            (dataset.labels[class_id], box)
            for class_id, box in zip(sample.class_ids, sample.boxes.tolist(), strict=True)
        ]
        for sample in dataset.samples
    }


def turn(path):
    """The same picture, stored on its side, as a phone would."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


@pytest.mark.parametrize("layout", layouts.WITH_SPLITS + layouts.WITHOUT_SPLITS)
def test_every_tools_export_gives_the_same_objects(tmp_path, layout):
    layout(tmp_path)
    turn(next(path for path in tmp_path.rglob("my photo*.png")))
    dataset = read_dataset(tmp_path)
    assert objects_of(dataset) == EXPECTED
    assert sorted(dataset.labels) == sorted(NAMES)
    assert (dataset.empty_boxes, dataset.unused_label_files) == (1, 0)
    assert {(sample.width, sample.height) for sample in dataset.samples} == {(200, 100)}
    assert len({sample.path.parent for sample in dataset.samples}) == 1
    if layout in layouts.WITH_SPLITS:
        assert (set(list_splits(tmp_path)), dataset.split) == ({"train", "val"}, "val")
        train = read_dataset(tmp_path, split="train")
        assert objects_of(train)["t.jpg"] == [("été", [5, 5, 25, 45])]
        assert train.labels == dataset.labels
        assert objects_of(read_dataset(tmp_path, split="valid")) == EXPECTED
    else:
        assert (list_splits(tmp_path), dataset.split) == ((), None)


@pytest.mark.parametrize(
    ("layout", "labels", "images"),
    [
        (layouts.coco_itself, "annotations/instances_val2017.json", None),
        (layouts.coco_itself, "annotations", None),
        (layouts.cvat_coco, "annotations/instances_Validation.json", None),
        (layouts.roboflow_coco, "valid", None),
        (layouts.roboflow_yolo, "data.yaml", None),
        (layouts.label_studio_voc, "Annotations", None),
        (layouts.label_studio_voc, "Annotations", "images"),
        (layouts.label_studio_yolo, ".", "images"),
    ],
)
def test_a_part_of_a_dataset_may_be_named(tmp_path, layout, labels, images):
    layout(tmp_path)
    dataset = read_dataset(tmp_path / labels, images=images and tmp_path / images)
    assert objects_of(dataset) == EXPECTED


@pytest.mark.parametrize(
    "layout", [layouts.roboflow_coco, layouts.label_studio_coco, layouts.roboflow_yolo]
)
def test_polygons_become_masks(tmp_path, layout):
    layout(tmp_path)
    dataset = read_dataset(tmp_path)
    expected = np.zeros((100, 200), bool)
    expected[20:60, 10:70] = True
    assert dataset.has_masks
    assert np.array_equal(dataset.samples[1].masks()[0].to_numpy(), expected)


@pytest.mark.parametrize("format_", ["coco", "yolo", "pascal_voc"])
def test_what_supervision_writes(tmp_path, format_):
    sv = pytest.importorskip("supervision")
    images = layouts.photos(tmp_path / "images", VAL)
    detections = {
        str(images / name): sv.Detections(
            np.array([box for _, box in objects], float).reshape(-1, 4),
            class_id=np.array([NAMES.index(label) for label, _ in objects], int),
        )
        for name, objects in EXPECTED.items()
    }
    places = {
        "coco": {"annotations_path": "all.json"},
        "yolo": {"annotations_directory_path": "labels", "data_yaml_path": "data.yaml"},
        "pascal_voc": {"annotations_directory_path": "xml"},
    }
    export = getattr(sv.DetectionDataset(NAMES, list(detections), detections), f"as_{format_}")
    export(**{name: str(tmp_path / place) for name, place in places[format_].items()})
    assert objects_of(read_dataset(tmp_path)) == EXPECTED


def test_crowds_difficult_objects_and_masks_without_boxes(tmp_path):
    content = layouts.coco_content(VAL)
    rle = {"size": [100, 200], "counts": [205, 10, 19785]}
    content["annotations"][0] |= {"iscrowd": 1, "bbox": [], "segmentation": rle}
    write_json(layouts.photos(tmp_path / "coco", VAL) / "a.json", content)
    sample = read_dataset(tmp_path / "coco").samples[1]
    assert (sample.is_crowd.tolist(), sample.boxes[0].tolist()) == ([True, False], [2, 5, 3, 15])
    assert [mask and mask.area for mask in sample.masks()] == [10, None]

    layouts.label_studio_voc(tmp_path / "voc")
    file = tmp_path / "voc/Annotations/1.xml"
    file.write_bytes(file.read_bytes().replace(b"<difficult>0", b"<difficult>1", 1))
    assert read_dataset(tmp_path / "voc").samples[1].is_optional.tolist() == [True, False]


def test_missing_and_spare_label_files_are_counted(tmp_path):
    layouts.ultralytics(tmp_path)
    write(tmp_path / "labels/val/deleted.txt", "0 0.5 0.5 0.1 0.1")
    dataset = read_dataset(tmp_path)
    assert (dataset.unlabelled_images, dataset.unused_label_files) == (1, 1)


def test_keypoints_and_track_ids_are_passed_over(tmp_path):
    layouts.label_studio_yolo(tmp_path)
    write(tmp_path / "labels/0.txt", "1.0\t0.5 0.5 0.5 0.5 17")
    assert objects_of(read_dataset(tmp_path))["0.jpg"] == [("hot dog", [50, 25, 150, 75])]
    layouts.data_yaml(tmp_path / "data.yaml", val="images", kpt_shape=[1, 2])
    write(tmp_path / "labels/0.txt", "1 0.5 0.5 0.5 0.5 0.1 0.1")
    assert objects_of(read_dataset(tmp_path))["0.jpg"] == [("hot dog", [50, 25, 150, 75])]


@pytest.mark.parametrize(
    ("layout", "file", "text", "message"),
    [
        (layouts.ultralytics, "labels/val/1.txt", "3 .5 .5 .1 .1", "1.txt.* does not name"),
        (layouts.ultralytics, "labels/val/1.txt", "0 50 50 10 10", "fractions"),
        (layouts.ultralytics, "labels/val/1.txt", "0 nan .5 .1 .1", "fractions"),
        (layouts.ultralytics, "labels/val/1.txt", "0 0,5 0,5 0,1 0,1", "such as 0.5"),
        (layouts.ultralytics, "labels/val/1.txt", "0 .9 .5 .5 .1 .1", "a box .* or a polygon"),
        (layouts.ultralytics, "labels/val/1.txt", "0 .5 .5 -.1 .1", "negative"),
        (layouts.ultralytics, "mine.yaml", "names: [a\n", "not valid YAML"),
        (layouts.ultralytics, "mine.yaml", "names: [a]\nnc: 2", "nc is 2"),
        (layouts.ultralytics, "mine.yaml", "names: [[a]]", "names must be"),
        (layouts.ultralytics, "mine.yaml", "names: [a]\nval: valid/images", "are not there"),
        (layouts.ultralytics, "other.yaml", "names: [a]", "name one"),
        (layouts.roboflow_darknet, "train/_darknet.labels", "été\nno", "differently"),
        (layouts.cvat_darknet, "valid.txt", "data/obj_valid_data/gone.jpg", "gone.jpg"),
        (layouts.label_studio_voc, "Annotations/1.xml", "<annotation>", "1.xml is not valid XML"),
        (layouts.label_studio_voc, "Annotations/2.xml", "<annotation/>", "1 of the 3 annotated"),
        (
            layouts.label_studio_voc,
            "Annotations/1.xml",
            "<annotation><object><name>no</name></object></annotation>",
            "xmin> must be a number",
        ),
        (
            layouts.voc_itself,
            "VOCdevkit/VOC2012/ImageSets/Main/val.txt",
            "9",
            "9, which has no XML",
        ),
        (layouts.voc_itself, "VOCdevkit/VOC2007/ImageSets/Main/val.txt", "1", "several datasets"),
        (layouts.roboflow_coco, "valid/_annotations.coco.json", '{"images": [', "not valid JSON"),
        (lambda root: layouts.photos(root, VAL), "1.txt", "0 .5 .5 .1 .1", "classes.txt"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, layout, file, text, message):
    layout(tmp_path)
    write(tmp_path / file, text)
    with pytest.raises(ObjdetError, match=message):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("layout", "image"),
    [
        (layouts.coco_itself, "val2017/1.jpg"),
        (layouts.cvat_coco, "images/Validation/1.jpg"),
        (layouts.coco_from_another_machine, "pictures/val/1.jpg"),
        (layouts.roboflow_voc, "valid/1.jpg"),
        (layouts.cvat_ultralytics, "images/Validation/1.jpg"),
    ],
)
def test_a_missing_image_is_not_replaced_by_its_namesake_in_train(tmp_path, layout, image):
    layout(tmp_path)
    (tmp_path / image).unlink()
    with pytest.raises(ObjdetError, match=r"1 of the 3 annotated images .*1\.jpg"):
        read_dataset(tmp_path)


def test_images_that_could_be_in_two_folders_are_refused(tmp_path):
    layouts.label_studio_coco(tmp_path)
    layouts.photos(tmp_path / "previews", VAL)
    with pytest.raises(ObjdetError, match="could be in"):
        read_dataset(tmp_path)
    assert objects_of(read_dataset(tmp_path, images=tmp_path / "images")) == EXPECTED


def test_local_files_of_label_studio(tmp_path):
    layouts.label_studio_coco(tmp_path)
    content = layouts.coco_content(VAL, "/data/local-files/?d=shots%5C")
    write(tmp_path / "result.json", json.dumps(content).replace("my photo", "my%20photo"))
    assert objects_of(read_dataset(tmp_path)) == EXPECTED


@pytest.mark.parametrize("layout", [layouts.label_studio_coco, layouts.label_studio_voc])
def test_labels_that_ignored_the_exif_orientation_are_refused(tmp_path, layout):
    layout(tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 8
    Image.new("RGB", (200, 100)).save(tmp_path / "images/1.jpg", exif=exif)
    with pytest.raises(ObjdetError, match=r"1\.jpg is 100 x 200 .* EXIF orientation"):
        read_dataset(tmp_path)


def test_a_split_without_any_label_file_is_refused(tmp_path):
    layouts.ultralytics(tmp_path)
    (tmp_path / "labels").rename(tmp_path / "elsewhere")
    with pytest.raises(ObjdetError, match="none of the 3 images has a label file"):
        read_dataset(tmp_path)


def test_an_unknown_split_lists_the_known_ones(tmp_path):
    layouts.roboflow_coco(tmp_path)
    with pytest.raises(ObjdetError, match="no split 'test'; it has train, val"):
        read_dataset(tmp_path, split="test")
    with pytest.raises(ObjdetError, match="has no splits"):
        read_dataset(tmp_path / "valid", split="test")
