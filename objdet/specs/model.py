"""A whole model."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from objdet.specs.base import Fraction, Spec
from objdet.specs.one_stage import SSD, RetinaNet, Yolact, YoloV2
from objdet.specs.preprocess import Preprocess
from objdet.specs.queries import Detr, Transformers
from objdet.specs.rcnn import RCNN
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


class ModelSpec(Spec):
    """Everything about a model but its tensors and class names.

    `classes` excludes the background. `unused_classes` counts trained outputs that are never
    reported, but which a softmax still needs. `evaluation` holds the published evaluation settings
    where they are not `thresholds` at its `eval_min_score`. `drop_empty` removes boxes with a zero
    side after mapping back. `norm_eps` serves when BatchNorm is folded.
    """

    network: Annotated[
        RCNN | RetinaNet | SSD | Yolact | YoloV2 | Yolo | Detr | Transformers,
        Field(discriminator="family"),
    ]
    preprocess: Preprocess
    classes: PositiveInt = 80
    unused_classes: NonNegativeInt = 0
    thresholds: Thresholds = Thresholds()
    evaluation: Thresholds | None = None
    drop_empty: bool = False
    norm_eps: float = 1e-5

    @property
    def default_thresholds(self) -> Thresholds:
        """No two boxes overlap by more than 1, so that is the threshold where there is no NMS."""
        return (
            self.thresholds if self.network.uses_nms else self.thresholds.replace(iou_threshold=1)
        )

    @property
    def evaluation_thresholds(self) -> Thresholds:
        defaults = self.default_thresholds
        return self.evaluation or defaults.replace(min_score=defaults.eval_min_score)
