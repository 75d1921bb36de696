"""Selection, decoding, NMS and RoIAlign. `kernels` holds their Triton twins."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from objdet.ops.boxes import decode
from objdet.ops.candidates import Candidates, Picks
from objdet.ops.nms import nms
from objdet.ops.roi_align import roi_align
from objdet.ops.select import select, select_per_class


@dataclass(frozen=True)
class Ops:
    """The operations that a network's forward calls; the defaults are plain PyTorch.

    With `static`, no shape may depend on the data, so that a forward can be captured or exported.
    Without it, networks skip work that cannot reach the result.
    """

    select: Callable[..., Picks] = select
    select_per_class: Callable[..., Picks] = select_per_class
    decode: Callable[..., Candidates] = decode
    nms: Callable[..., Tensor] = nms
    roi_align: Callable[..., Tensor] = roi_align
    static: bool = False

    def suppress(
        self, found: Candidates, iou_threshold: Tensor, limit: int, *, fast: bool = False
    ) -> Candidates:
        """The best `limit` candidates that survive NMS within their class, by falling score."""
        found = found.take(found.scores.argsort(dim=1, descending=True, stable=True))
        return found.take(self.nms(found, iou_threshold, limit, fast))
