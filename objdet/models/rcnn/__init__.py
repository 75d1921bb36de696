"""Faster R-CNN (Ren et al., 2015) and Mask R-CNN (He et al., 2017), on a feature pyramid."""

from objdet.models.rcnn.network import RCNN

__all__ = ["RCNN"]
