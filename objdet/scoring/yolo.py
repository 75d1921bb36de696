"""The `yolo` folder: a label file for each image, for labelling tools to start from."""

from collections.abc import Sequence
from pathlib import Path

from objdet.errors import ObjdetError
from objdet.labels import read_labels
from objdet.scoring.mirror import Mirror
from objdet.scoring.rows import Row
from objdet.scoring.sources import Sources, is_video

_CLASS_LIST = "classes.txt"


def label_name(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return f"{folder}{slash}{name.rpartition('.')[0] or name}.txt"


class YoloLabels:
    """A label file that someone else wrote, or has corrected since, is left alone and `kept`."""

    def __init__(self, folder: Path, sources: Sources) -> None:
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

    def write(self, row: Row) -> None:
        width, height = row["width"], row["height"]
        lines = []
        for found in row["detections"]:
            x1, y1, x2, y2 = found["box"]
            if x2 > x1 and y2 > y1:
                centre = f"{(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f}"
                size = f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}"
                lines.append(f"{found['class_id']} {centre} {size}\n")
        self._write(label_name(row["image"]), self._root / row["image"], "".join(lines))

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
