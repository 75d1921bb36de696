"""Triton twins of the plain operations. None waits for the device, and no shape depends on data.

Kernels that feed a comparison divide exactly and do not fuse multiply-adds, as the twins do not.
"""

from objdet.ops import Ops
from objdet.ops.kernels.boxes import decode
from objdet.ops.kernels.nms import nms
from objdet.ops.kernels.roi_align import roi_align
from objdet.ops.kernels.select import select, select_per_class
from objdet.ops.kernels.soft_nms import soft_nms

KERNELS = Ops(select, select_per_class, decode, nms, roi_align, soft_nms, static=True)
