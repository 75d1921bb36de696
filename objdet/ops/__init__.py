"""Selection, decoding, NMS and RoIAlign. `kernels` holds their Triton twins."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from objdet.ops.boxes import decode
from objdet.ops.candidates import Candidates, TopK
from objdet.ops.nms import nms
from objdet.ops.roi_align import roi_align
from objdet.ops.select import select, select_per_class


@dataclass(frozen=True)
class Ops:
    """The operations that a network's forward calls; the defaults are plain PyTorch.

    With `static`, no shape may depend on the data, so that a forward can be captured or exported.
    Without it, networks skip work that cannot reach the result.
    """

    select: Callable[..., TopK] = select
    select_per_class: Callable[..., TopK] = select_per_class
    decode: Callable[..., Candidates] = decode
    nms: Callable[..., Tensor] = nms
    roi_align: Callable[..., Tensor] = roi_align
    static: bool = False

    def suppress(
        self,
        found: Candidates,
        iou_threshold: Tensor,
        limit: int,
        *,
        fast: bool = False,
        merge_classes: Tensor | None = None,
    ) -> Candidates:
        """The best `limit` candidates that survive NMS, by falling score.

        Boxes compete within their class, or with all others if the flag `merge_classes` is set.
        """
        found = found.take(found.scores.argsort(dim=1, descending=True, stable=True))
        rivals = found
        if merge_classes is not None:
            rivals = found._replace(classes=found.classes.masked_fill(merge_classes, 0))
        return found.take(self.nms(rivals, iou_threshold, limit, fast))
