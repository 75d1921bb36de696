"""One small dataset, laid out as each labelling tool exports it."""

import json
from pathlib import Path

import yaml
from PIL import Image

WIDTH, HEIGHT = 200, 100
NAMES = ["no", "hot dog", "été"]
# Each image's objects, as a class id and corners. The first image of `val` shows none.
SPLITS = {
    "train": {"1.jpg": [(0, (0, 0, 50, 50))], "t.jpg": [(2, (5, 5, 25, 45))]},
    "val": {
        "0.jpg": [],
        "1.jpg": [(1, (10, 20, 70, 60)), (0, (100, 0, 200, 100))],
        "my photo.v2.png": [(2, (33, 7, 58, 91)), (1, (40, 40, 40, 40))],
    },
}
VAL = SPLITS["val"]


def write(path: Path, text: str) -> Path:
    """As Notepad saves it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def photos(folder: Path, images) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in images:
        Image.new("RGB", (WIDTH, HEIGHT), "grey").save(folder / name)
    return folder


def outline(box):
    x1, y1, x2, y2 = box
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def coco_content(images, prefix="", first_id=1, segmentation=lambda box: []):
    return {
        "images": [
            {"id": id_, "file_name": prefix + name, "width": WIDTH, "height": HEIGHT}
            for id_, name in enumerate(images)
        ],
        "categories": [
            {"id": id_, "name": name, "supercategory": "things"}
            for id_, name in enumerate(NAMES, first_id)
        ],
        "annotations": [
            {
                "image_id": id_,
                "category_id": class_id + first_id,
                "bbox": [box[0], box[1], box[2] - box[0], box[3] - box[1]],
                "segmentation": segmentation(box),
            }
            for id_, objects in enumerate(images.values())
            for class_id, box in objects
        ],
    }


def write_json(path, content):
    return write(path, json.dumps(content, indent=1, ensure_ascii=False))


def yolo_labels(folder, images, *, polygons=False, empty_files=True):
    for name, objects in images.items():
        lines = []
        for class_id, (x1, y1, x2, y2) in objects:
            box = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
            numbers = outline((x1, y1, x2, y2)) if polygons else box
            shares = (f"{n / (WIDTH, HEIGHT)[axis % 2]:.6f}" for axis, n in enumerate(numbers))
            lines.append(f"{class_id} {' '.join(shares)} \n\n")
        if lines or empty_files:
            write((folder / name).with_suffix(".txt"), "".join(lines))


def voc_labels(folder, images, head="", shift=(0, 0), *, empty_files=True, file_name=None):
    for name, objects in images.items():
        items = "".join(
            f"<object><name>{NAMES[class_id]}</name><difficult>0</difficult>"
            "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part><bndbox>"
            f"<xmin>{x1 + shift[0]}</xmin><xmax>{x2 + shift[1]}</xmax>"
            f"<ymin>{y1 + shift[0]}</ymin><ymax>{y2 + shift[1]}</ymax></bndbox></object>\n"
            for class_id, (x1, y1, x2, y2) in objects
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        text = f"<annotation>{head}<filename>{file_name or name}</filename>{size}\n{items}"
        if objects or empty_files:
            write((folder / name).with_suffix(".xml"), f"{text}</annotation>")


def data_yaml(path, /, **fields):
    return write(path, yaml.safe_dump({"names": NAMES} | fields, allow_unicode=True))


def each_split(spelling="val"):
    return [("train", SPLITS["train"]), (spelling, VAL)]


def coco_itself(root):
    for split, images in each_split():
        photos(root / f"{split}2017", images)
        write_json(root / f"annotations/instances_{split}2017.json", coco_content(images))
        write_json(root / f"annotations/captions_{split}2017.json", {"images": []})


def roboflow_coco(root):
    for split, images in each_split("valid"):
        content = coco_content(images, segmentation=lambda box: [outline(box)])
        content["categories"].insert(0, {"id": 0, "name": "things", "supercategory": "none"})
        write_json(photos(root / split, images) / "_annotations.coco.json", content)


def cvat_coco(root):
    for split, images in [("Train", SPLITS["train"]), ("Validation", VAL)]:
        photos(root / "images" / split, images)
        write_json(root / f"annotations/instances_{split}.json", coco_content(images))


def label_studio_coco(root):
    photos(root / "images", VAL)
    prefix = "..\\..\\label-studio\\media\\upload\\4\\"
    write_json(root / "result.json", coco_content(VAL, prefix, first_id=0, segmentation=outline))


def coco_from_another_machine(root):
    for split, images in each_split():
        photos(root / "pictures" / split, images)
        write_json(root / f"cells-{split}.json", coco_content(images, f"C:\\Users\\me\\{split}\\"))


def ultralytics(root):
    for split, images in each_split():
        photos(root / "images" / split, images)
        yolo_labels(root / "labels" / split, images, empty_files=False)
    text = "path: ../datasets/mine\ntrain: images/train\nval: images/val\ntest:  # none\nnames:\n"
    write(root / "mine.yaml", text + "".join(f"  {n}: {name}\n" for n, name in enumerate(NAMES)))


def roboflow_yolo(root):
    for split, images in each_split("valid"):
        photos(root / split / "images", images)
        yolo_labels(root / split / "labels", images, polygons=True)
    places = {"train": "../train/images", "val": "../valid/images", "test": "../test/images"}
    data_yaml(root / "data.yaml", nc=3, roboflow={"version": 1}, **places)


def yolo_from_another_machine(root):
    roboflow_yolo(root)
    data_yaml(root / "data.yaml", train="/content/x/train/images", val=["D:\\x\\valid\\images"])


def roboflow_darknet(root):
    for split, images in each_split("valid"):
        yolo_labels(photos(root / split, images), images)
        write(root / split / "_darknet.labels", "\n".join(NAMES))


def cvat_ultralytics(root):
    for split, images in [("Train", SPLITS["train"]), ("Validation", VAL)]:
        photos(root / "images" / split, images)
        yolo_labels(root / "labels" / split, images)
        write(root / f"{split}.txt", "\n".join(f"data/images/{split}/{name}" for name in images))
    data_yaml(root / "data.yaml", path=".", Train="Train.txt", Validation="Validation.txt")


def cvat_darknet(root):
    write(root / "obj.names", "\n".join(NAMES))
    for split, images in each_split("valid"):
        yolo_labels(photos(root / f"obj_{split}_data", images), images)
        write(root / f"{split}.txt", "\n".join(f"data/obj_{split}_data/{name}" for name in images))


def label_studio_yolo(root):
    photos(root / "images", VAL)
    yolo_labels(root / "labels", VAL)
    write(root / "classes.txt", "\n".join(NAMES))
    write_json(root / "notes.json", {"categories": [], "info": {}})


def labelimg_yolo(root):
    yolo_labels(photos(root, VAL), VAL, empty_files=False)
    write(root / "classes.txt", "\n".join(NAMES))


def voc_itself(root):
    root /= "VOCdevkit/VOC2012"
    images = {"t.jpg": SPLITS["train"]["t.jpg"]} | VAL
    photos(root / "JPEGImages", images)
    photos(root / "SegmentationClass", ["1.png"])
    head = "<source><database>The VOC2008 Database</database></source>"
    voc_labels(root / "Annotations", images, head, (1, 0))
    write(root / "ImageSets/Main/train.txt", "t\n")
    write(root / "ImageSets/Main/no_train.txt", "t -1\n")
    write(root / "ImageSets/Main/val.txt", "\n".join(Path(name).stem for name in VAL))


def roboflow_voc(root):
    head = "<folder></folder><source><database>roboflow.com</database></source>"
    for split, images in each_split("valid"):
        voc_labels(photos(root / split, images), images, head, (1, 1))


def label_studio_voc(root):
    photos(root / "images", VAL)
    voc_labels(root / "Annotations", VAL, empty_files=False)


def labelimg_voc_renamed_since(root):
    voc_labels(photos(root, VAL), VAL, empty_files=False, file_name="IMG_0001.JPG")


WITH_SPLITS = [
    coco_itself, roboflow_coco, cvat_coco, coco_from_another_machine, ultralytics, roboflow_yolo,
    yolo_from_another_machine, roboflow_darknet, cvat_ultralytics, cvat_darknet, voc_itself,
    roboflow_voc,
]  # fmt: skip
WITHOUT_SPLITS = [
    label_studio_coco, label_studio_yolo, labelimg_yolo, label_studio_voc,
    labelimg_voc_renamed_since,
]  # fmt: skip
