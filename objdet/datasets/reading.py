"""`read_dataset`: telling which format a path holds, and reading one split of it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from objdet.datasets import coco, voc, yolo
from objdet.datasets.checks import check_units
from objdet.datasets.folder import Folder
from objdet.datasets.records import Dataset
from objdet.datasets.splits import Readers, choose_split, public_names
from objdet.errors import ObjdetError
from objdet.files.paths import expand_home

StrPath: TypeAlias = str | os.PathLike[str]

_WHAT_IS_READ = (
    "a dataset is a COCO .json, a YOLO data.yaml, or a folder that holds one of those, Pascal "
    "VOC's .xml files, or YOLO's .txt files with a classes.txt"
)


def read_dataset(
    path: StrPath,
    *,
    split: str | None = None,
    images: StrPath | None = None,
    open_images: bool = True,
) -> Dataset:
    """One split, checked: by default `val`, or else `test`, or else all that there is.

    `images` is their folder, if they lie apart from the labels. Each must be there, with the size
    that its labels state; without `open_images`, only those of no stated size are needed.
    """
    readers = _find_readers(path, images, open_images)
    name = choose_split(readers, split, Path(path))
    public = {own: public for public, own in public_names(readers).items()}
    dataset = replace(readers[name](), split=public[name] or None)
    check_units(dataset)
    return dataset


def list_splits(path: StrPath, *, images: StrPath | None = None) -> tuple[str, ...]:
    """A dataset's own splits, of which the usual three are called `train`, `val` and `test`."""
    return tuple(filter(None, public_names(_find_readers(path, images, open_images=False))))


def _find_readers(given: StrPath, image_folder: StrPath | None, open_images: bool) -> Readers:
    path = _absolute(given)
    if not path.exists():
        raise ObjdetError(f"{given}: no such file or folder")
    images = None if image_folder is None else Folder(_absolute(image_folder))
    if images and not images.root.is_dir():
        raise ObjdetError(f"{image_folder}: no such folder of images")
    if path.is_dir():
        return _folder_readers(Folder(path), images, open_images)
    if path.suffix.lower() in (".yaml", ".yml"):
        return yolo.config_readers(path, images)
    if path.suffix.lower() != ".json" and not images:
        raise ObjdetError(f"cannot read {given}: {_WHAT_IS_READ}")
    images = images or Folder(_top(path.parent))
    return coco.readers([path], path.parent.parent, images, open_images=open_images)


def _folder_readers(labels: Folder, given: Folder | None, open_images: bool) -> Readers:
    """A model's predictions may have been saved among the labels, so their forms come last."""
    config = yolo.find_config(labels)
    if config and config.parent == labels.root:
        return yolo.config_readers(config, given)
    top = _top(labels.root)
    images = given or (labels if top == labels.root or labels.images else Folder(top))
    if voc.has_labels(labels):
        return voc.readers(labels, images, open_images=open_images)
    if files := coco.find_files(labels):
        return coco.readers(files, labels.root, images, open_images=open_images)
    class_lists = yolo.class_lists(labels)
    if config and all(len(file.parts) >= len(config.parts) for file in class_lists):
        return yolo.config_readers(config, given)
    if class_lists:
        return yolo.folder_readers(labels, images)
    if files := coco.find_files(labels, by_objdet=True):
        return coco.readers(files, labels.root, images, open_images=open_images)
    raise ObjdetError(f"{labels.root} holds no labels that objdet reads: {_WHAT_IS_READ}")


def _absolute(path: StrPath) -> Path:
    # Links are not followed: a folder of labels lies beside the link to its images.
    return Path(os.path.abspath(expand_home(path)))  # noqa: PTH100


def _top(folder: Path) -> Path:
    """The dataset's folder, in which the images are looked for, from that of its labels."""
    return folder.parent if folder.name.lower() in ("annotations", "labels") else folder
