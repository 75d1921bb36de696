"""The `yolo` folder: a label file for each image, for labelling tools to start from."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from objdet.errors import ObjdetError
from objdet.labels import read_labels
from objdet.results.coco import label_rings
from objdet.results.polygons import join
from objdet.scoring.mirror import Mirror
from objdet.scoring.rows import Row
from objdet.scoring.sources import Sources, is_video

_CLASS_LIST = "classes.txt"
_DATASET_FILE = "data.yaml"


def label_name(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return f"{folder}{slash}{name.rpartition('.')[0] or name}.txt"


class YoloLabels:
    """A label file that someone else wrote, or has corrected since, is left alone and `kept`."""

    def __init__(self, folder: Path, sources: Sources, *, polygons: bool) -> None:
        self._polygons = polygons
        self._mirror = mirror = Mirror(folder)
        self._root = sources.root
        self.kept: list[str] = []
        owners = {_CLASS_LIST: "the class list"}
        for key in sources.keys:
            if is_video(key):
                raise ObjdetError(f"{key} is a video, and YOLO label files are for images")
            name = label_name(key)
            # Tools find labels by the image's stem, so no other name would help either of them.
            if owners.setdefault(name, key) != key:
                raise ObjdetError(
                    f"{owners[name]} and {key} would share the label file {name}; rename one"
                )
            if (
                mirror.has(name)
                and not mirror.is_about(name, self._root / key)
                and mirror.wrote(name)
            ):
                raise ObjdetError(
                    f"{folder / name} holds the labels of another image than {self._root / key}; "
                    "choose another folder for the labels"
                )

    def check_classes(self, labels: Sequence[str]) -> None:
        """Refuse a folder whose labels number the classes differently."""
        path = self._mirror.folder / _CLASS_LIST
        if path.exists() and read_labels(path)[: len(labels)] != tuple(labels):
            raise ObjdetError(
                f"{path} lists other classes than the model's; choose another folder for the labels"
            )

    def write_classes(self, labels: Sequence[str]) -> None:
        if not self._mirror.has(_CLASS_LIST):
            self._write(_CLASS_LIST, self._root, "".join(f"{label}\n" for label in labels))

    def write_dataset_file(self, labels: Sequence[str]) -> None:
        """The class names, and the image folders of this run and of earlier ones."""
        folder, root = self._mirror.folder, self._root.resolve()
        # Relative where possible, so that photos and their labels can move together.
        images = Path(os.path.relpath(root, folder)) if root.drive == folder.drive else root
        folders = [images.as_posix()]
        if self._mirror.wrote(_DATASET_FILE):
            earlier = yaml.safe_load((folder / _DATASET_FILE).read_bytes())["train"]
            earlier = [earlier] if isinstance(earlier, str) else earlier
            folders = sorted({*folders, *(name for name in earlier if (folder / name).is_dir())})
        # Trainers insist on both splits, and only the user can choose what to hold out.
        splits = {
            name: folders[0] if len(folders) == 1 else [*folders] for name in ("train", "val")
        }
        fields = splits | {"nc": len(labels), "names": list(labels)}
        text = yaml.safe_dump(fields, allow_unicode=True, sort_keys=False)
        self._write(_DATASET_FILE, self._root, text)

    def write(self, row: Row) -> None:
        lines = []
        for found in row["detections"]:
            x1, y1, x2, y2 = found["box"]
            if x2 > x1 and y2 > y1:
                numbers = " ".join(
                    f"{x / row['width']:.6f} {y / row['height']:.6f}" for x, y in self._pairs(found)
                )
                lines.append(f"{found['class_id']} {numbers}\n")
        self._write(label_name(row["image"]), self._root / row["image"], "".join(lines))

    def _pairs(self, found: dict[str, Any]) -> list[Any]:
        """In pixels: the points of the object's one polygon, or else its box's centre and size."""
        if self._polygons:
            return list(join(label_rings(found))[:-1].tolist())
        x1, y1, x2, y2 = found["box"]
        return [((x1 + x2) / 2, (y1 + y2) / 2), (x2 - x1, y2 - y1)]

    def _write(self, name: str, source: Path, text: str) -> None:
        content = b"text:" + text.encode()
        if self._mirror.has(name):
            if self._mirror.is_made_from(name, content):
                return
            if not self._mirror.wrote(name):
                self.kept.append(name)
                return
        with self._mirror.writing(name, source, content) as draft:
            draft.write_bytes(text.encode())
