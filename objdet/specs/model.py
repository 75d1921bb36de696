"""A whole model."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from objdet.specs.base import Fraction, Spec
from objdet.specs.one_stage import SSD, RetinaNet, Yolact, YoloV2
from objdet.specs.preprocess import Preprocess
from objdet.specs.queries import Detr, Transformers
from objdet.specs.rcnn import RCNN
from objdet.specs.rtmdet import RTMDet
from objdet.specs.yolo import Yolo


class Thresholds(Spec):
    """What a prediction keeps. Scores must exceed `min_score`.

    `eval_min_score` is the origin's own score threshold, at which its AP was measured. With
    `validation`, a model is run as its origin's validation runs it, where that differs in more than
    these numbers.
    """

    min_score: Fraction = 0.3
    eval_min_score: Fraction = 0.05
    iou_threshold: Fraction = 0.5
    max_detections: PositiveInt = 100
    validation: bool = False


class SoftNms(Spec):
    """NMS that lowers the scores of a kept box's rivals, and drops those below `min_score`.

    A score is multiplied by exp(-IoU^2 / `sigma`) if `gaussian`. Otherwise, from the IoU threshold
    on, it is by 1 - IoU if `linear`, and by 0 if `naive`.
    """

    method: Literal["linear", "gaussian", "naive"] = "linear"
    sigma: PositiveFloat = 0.5
    min_score: Fraction = 0.001


class ModelSpec(Spec):
    """Everything about a model but its tensors and class names.

    `classes` excludes the background. `unused_classes` counts trained outputs that are never
    reported, but which a softmax still needs. `evaluation` holds the published evaluation settings
    where they are not `thresholds` at its `eval_min_score`. `drop_empty` removes boxes with a zero
    side after mapping back. `norm_eps` serves when a BatchNorm that has no spec is folded.
    """

    network: Annotated[
        RCNN | RetinaNet | RTMDet | SSD | Yolact | YoloV2 | Yolo | Detr | Transformers,
        Field(discriminator="family"),
    ]
    preprocess: Preprocess
    classes: PositiveInt = 80
    unused_classes: NonNegativeInt = 0
    thresholds: Thresholds = Thresholds()
    evaluation: Thresholds | None = None
    drop_empty: bool = False
    norm_eps: float = 1e-5
    soft_nms: SoftNms | None = None

    @property
    def default_thresholds(self) -> Thresholds:
        """No two boxes overlap by more than 1, so that is the threshold where there is no NMS."""
        return (
            self.thresholds if self.network.uses_nms else self.thresholds.replace(iou_threshold=1)
        )

    @property
    def evaluation_thresholds(self) -> Thresholds:
        defaults = self.default_thresholds
        lowest = defaults.eval_min_score
        if self.soft_nms is not None:  # Its origin applies the threshold before it, and not after.
            lowest = min(lowest, self.soft_nms.min_score)
        return self.evaluation or defaults.replace(min_score=lowest)
