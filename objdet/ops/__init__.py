"""Selection, decoding, NMS and RoIAlign. `kernels` holds their Triton twins."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from objdet.ops.boxes import decode
from objdet.ops.candidates import EMPTY, Candidates, TopK
from objdet.ops.nms import nms
from objdet.ops.roi_align import roi_align
from objdet.ops.select import select, select_per_class
from objdet.ops.soft_nms import soft_nms
from objdet.specs import SoftNms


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
    soft_nms: Callable[..., tuple[Tensor, Tensor]] = soft_nms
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
        return found.take(self.nms(_as_rivals(found, merge_classes), iou_threshold, limit, fast))

    def suppress_softly(
        self,
        found: Candidates,
        iou_threshold: Tensor,
        limit: int,
        spec: SoftNms,
        min_scores: Tensor,
        merge_classes: Tensor | None = None,
    ) -> Candidates:
        """As `suppress`, by soft NMS, for scores that are probabilities.

        A candidate goes once its score is below its class's in `min_scores`.
        """
        least = min_scores.clamp(min=spec.min_score)[found.classes]
        found = found._replace(scores=found.scores.where(found.scores >= least, 0))
        rivals = _as_rivals(found, merge_classes)
        slots, scores = self.soft_nms(rivals, least, iou_threshold, spec, limit)
        return found.take(slots)._replace(scores=scores.where(scores > 0, EMPTY))


def _as_rivals(found: Candidates, merge_classes: Tensor | None) -> Candidates:
    if merge_classes is None:
        return found
    return found._replace(classes=found.classes.masked_fill(merge_classes, 0))
