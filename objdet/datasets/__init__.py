"""Labelled images in COCO's, YOLO's or Pascal VOC's format, as plain records."""

from objdet.datasets.reading import list_splits, read_dataset
from objdet.datasets.records import Dataset, Sample

__all__ = ["Dataset", "Sample", "list_splits", "read_dataset"]
