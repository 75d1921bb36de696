"""Frozen descriptions of architectures and of pre- and post-processing.

Whatever differs between the original frameworks is data here. Saved models store these fields by
name, so renaming one needs a migration.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

Origin = Literal["yolact", "rtodlab", "detectron2", "mmdetection", "torchvision", "transformers"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return self.model_validate({**dict(self), **changes})


class Stretch(Spec):
    """Resize to a fixed size, ignoring the aspect ratio."""

    kind: Literal["stretch"] = "stretch"
    height: PositiveInt
    width: PositiveInt


class Fit(Spec):
    """Scale the shorter side to `shorter`, unless the longer would then exceed `longer`.

    `rounding` is the arithmetic, which decides the last pixel: one factor, rounded to `nearest`
    (MMDetection) or by `floor` (torchvision); `two_step`, a second factor for the cap
    (Detectron2); `shorter_first`, rounding that side and flooring the other (transformers). Each
    side is then cut down to a `multiple`.
    """

    kind: Literal["fit"] = "fit"
    shorter: PositiveInt = 800
    longer: PositiveInt = 1333
    rounding: Literal["nearest", "floor", "two_step", "shorter_first"]
    multiple: PositiveInt = 1


class Within(Spec):
    """Scale to fit a box, keeping the aspect ratio and rounding down."""

    kind: Literal["within"] = "within"
    height: PositiveInt
    width: PositiveInt


class Preprocess(Spec):
    """From an RGB image to the network's input. A `size` of None keeps the image's own.

    Of the bilinear filters, `float` and `opencv` (its integer arithmetic) do not antialias, and
    `pillow` and `torch` (on bytes) do; `bicubic` (on bytes) does not. `mean` and `std` are on the
    0-255 scale, in the order of `channels`. Zeros are added right and below, after normalising, to
    a multiple of `pad_to` and at least to the height and width of `canvas`.
    """

    size: Annotated[Stretch | Fit | Within, Field(discriminator="kind")] | None
    filter: Literal["float", "opencv", "pillow", "torch", "bicubic"]
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (58.395, 57.12, 57.375)
    pad_to: PositiveInt = 1
    canvas: tuple[PositiveInt, PositiveInt] = (1, 1)


class ResNet(Spec):
    """A bottleneck ResNet or ResNeXt. `deformable` lists each stage's deformable blocks."""

    kind: Literal["resnet"] = "resnet"
    blocks: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (3, 4, 6, 3)
    groups: PositiveInt = 1
    group_width: PositiveInt = 64
    stem_channels: PositiveInt = 64
    first_stage_channels: PositiveInt = 256
    stride_in_1x1: bool = False
    deformable: tuple[tuple[int, ...], ...] = ((), (), (), ())
    modulated: bool = False
    offset_groups: PositiveInt = 1


class Darknet53(Spec):
    kind: Literal["darknet53"] = "darknet53"


class Pyramid(Spec):
    """An FPN over the trunk's stages from `first_stage` on (0 has stride 4).

    `extra_levels` coarser ones follow, either by `subsample` or by strided convolutions that start
    from the last `trunk` stage, `lateral` or `output`. `extra_relu` puts a ReLU between those.
    """

    first_stage: Annotated[int, Field(ge=0, le=3)] = 0
    channels: PositiveInt = 256
    upsample: Literal["nearest", "bilinear"] = "nearest"
    fuse: Literal["sum", "mean"] = "sum"
    output_relu: bool = False
    extra_levels: NonNegativeInt = 1
    extra_from: Literal["subsample", "trunk", "lateral", "output"] = "subsample"
    extra_relu: bool = False


class Anchors(Spec):
    """Anchors per level, in input pixels: `sizes` times `ratios` (height / width), or `shapes`.

    A single list of sizes or ratios serves every level. A cell's centre is (index + `offset`)
    times the stride, which is as listed (`fixed`), or input size / cells (`exact`, `floor`).
    """

    strides: tuple[PositiveFloat, ...]
    sizes: tuple[tuple[PositiveFloat, ...], ...] = ()
    ratios: tuple[tuple[PositiveFloat, ...], ...] = ((0.5, 1.0, 2.0),)
    shapes: tuple[tuple[tuple[PositiveFloat, PositiveFloat], ...], ...] = ()
    outer_loop: Literal["size", "ratio"] = "size"
    offset: float = 0.0
    spacing: Literal["fixed", "exact", "floor"] = "fixed"
    whole_corners: bool = False
    height_is_width: bool = False

    def cell(self, level: int) -> list[tuple[float, float]]:
        """Width and height of each anchor in one cell of a level, in the head's channel order."""
        if self.shapes:
            return list(self.shapes[level])
        sizes, ratios = (rows[level % len(rows)] for rows in (self.sizes, self.ratios))
        pairs = [(size, ratio) for size in sizes for ratio in ratios]
        if self.outer_loop == "ratio":
            pairs = [(size, ratio) for ratio in ratios for size in sizes]
        shapes = [(size / math.sqrt(ratio), size * math.sqrt(ratio)) for size, ratio in pairs]
        if self.height_is_width:
            return [(width, width) for width, _ in shapes]
        if self.whole_corners:
            return [(2.0 * round(width / 2), 2.0 * round(height / 2)) for width, height in shapes]
        return shapes


class BoxCoder(Spec):
    """How (dx, dy, dw, dh) * `scale` + `shift` moves a reference box, and what happens next.

    The centre moves by a share of the `reference`'s size, or by a sigmoid within its `cell`. dw and
    dh are capped at ln(62.5) from `above`, on `both` sides, or not at all. Before NMS, boxes are
    clipped to the resized image if `clip`, and dropped unless both sides exceed `min_side`.
    """

    scale: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
    shift: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    centre: Literal["reference", "cell"] = "reference"
    cap: Literal["none", "above", "both"] = "above"
    clip: bool = True
    min_side: float | None = None


class Pooler(Spec):
    """RoIAlign over the first `levels` of the pyramid.

    A box whose sqrt(area) is below twice `finest_size` pools from the finest level, and each
    doubling moves it one up. A `sampling_ratio` of 0 takes ceil(bin size) samples along each axis.
    """

    size: PositiveInt = 7
    sampling_ratio: NonNegativeInt = 0
    aligned: bool = True
    levels: PositiveInt = 4
    finest_size: PositiveFloat = 56.0


class Proposals(Spec):
    """The region proposal network. `convs` are the widths of its 3x3 layers."""

    anchors: Anchors
    convs: tuple[PositiveInt, ...] = (256,)
    coder: BoxCoder = BoxCoder(min_side=0.0)
    candidates: PositiveInt = 1000
    iou_threshold: Fraction = 0.7
    count: PositiveInt = 1000


class BoxHead(Spec):
    """R-CNN's second stage. Its classifier has a background logit under either `activation`."""

    pooler: Pooler = Pooler()
    convs: tuple[PositiveInt, ...] = ()
    linears: tuple[PositiveInt, ...] = (1024, 1024)
    coder: BoxCoder = BoxCoder(scale=(0.1, 0.1, 0.2, 0.2))
    class_agnostic: bool = False
    activation: Literal["softmax", "sigmoid"] = "softmax"


class MaskHead(Spec):
    """`whole_pixels` pastes into the box grown by one mask cell and truncated to integers."""

    pooler: Pooler = Pooler(size=14)
    convs: tuple[PositiveInt, ...] = (256, 256, 256, 256)
    upsample_channels: PositiveInt = 256
    class_agnostic: bool = False
    threshold: Fraction = 0.5
    whole_pixels: bool = False


class RCNN(Spec):
    family: Literal["rcnn"] = "rcnn"
    trunk: ResNet = ResNet()
    pyramid: Pyramid = Pyramid()
    proposals: Proposals
    box_head: BoxHead = BoxHead()
    mask_head: MaskHead | None = None


class RetinaNet(Spec):
    """`candidates` caps the (anchor, class) pairs of each level."""

    family: Literal["retinanet"] = "retinanet"
    trunk: ResNet = ResNet()
    pyramid: Pyramid
    anchors: Anchors
    tower: tuple[PositiveInt, ...] = (256, 256, 256, 256)
    coder: BoxCoder = BoxCoder()
    candidates: PositiveInt = 1000


class SSD(Spec):
    """SSD300 on VGG-16. `candidates` caps the (anchor, class) pairs of each level."""

    family: Literal["ssd"] = "ssd"
    anchors: Anchors
    coder: BoxCoder = BoxCoder(scale=(0.1, 0.1, 0.2, 0.2), cap="both", min_side=0.0)
    candidates: PositiveInt = 1000


class Yolact(Spec):
    """`candidates` caps the anchors of each class; `rescore` is YOLACT++'s mask scoring."""

    family: Literal["yolact"] = "yolact"
    trunk: Annotated[ResNet | Darknet53, Field(discriminator="kind")] = ResNet()
    pyramid: Pyramid = Pyramid(
        first_stage=1, upsample="bilinear", output_relu=True, extra_levels=2, extra_from="output"
    )
    anchors: Anchors
    coder: BoxCoder = BoxCoder(scale=(0.1, 0.1, 0.2, 0.2), cap="none", clip=False)
    candidates: PositiveInt = 200
    prototypes: PositiveInt = 32
    rescore: bool = False


class YoloV2(Spec):
    """`candidates` caps the (anchor, class) pairs, unless more detections are asked for."""

    family: Literal["yolov2"] = "yolov2"
    anchors: Anchors
    coder: BoxCoder = BoxCoder(centre="cell", cap="none", clip=False)
    candidates: PositiveInt = 100


class Detr(Spec):
    family: Literal["detr"] = "detr"
    trunk: ResNet = ResNet()
    width: PositiveInt = 256
    heads: PositiveInt = 8
    hidden: PositiveInt = 2048
    layers: PositiveInt = 6
    queries: PositiveInt = 100


class Transformers(Spec):
    """A query-based detector that transformers builds from `config`, the JSON of its settings.

    `outputs` are the logits to report, in the order of the labels. Under a `softmax` a query gives
    one detection, and under a `sigmoid` one for each class.
    """

    family: Literal["transformers"] = "transformers"
    config: str
    outputs: tuple[NonNegativeInt, ...]
    activation: Literal["softmax", "sigmoid"]
    masks: bool = False


class Thresholds(Spec):
    """What a prediction keeps. Scores must exceed `min_score`.

    `floor` is the origin's own score threshold, at which its AP was measured.
    """

    min_score: Fraction = 0.3
    floor: Fraction = 0.05
    iou_threshold: Fraction = 0.5
    max_detections: PositiveInt = 100


class ModelSpec(Spec):
    """Everything about a model but its tensors and class names.

    `classes` excludes the background. `unused_classes` counts trained outputs that are never
    reported, but which a softmax still needs. `evaluation` holds the published evaluation settings
    where they are not `thresholds` at its floor. `drop_empty` removes boxes with a zero side after
    mapping back. `norm_eps` serves when BatchNorm is folded.
    """

    network: Annotated[
        RCNN | RetinaNet | SSD | Yolact | YoloV2 | Detr | Transformers,
        Field(discriminator="family"),
    ]
    preprocess: Preprocess
    classes: PositiveInt = 80
    unused_classes: NonNegativeInt = 0
    thresholds: Thresholds = Thresholds()
    evaluation: Thresholds | None = None
    drop_empty: bool = False
    norm_eps: float = 1e-5
