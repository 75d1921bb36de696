"""torchvision's files, which hold tensors and nothing else."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origins.recipe import Hints, Recipe, Sources, over_defaults, zoo_spec
from objdet.checkpoints.origins.shapes import checked_anchors, count_layers, resnet, shape
from objdet.checkpoints.resizing import LARGEST, input_side
from objdet.checkpoints.settings import (
    Section,
    count,
    flag,
    fraction,
    layer_count,
    list_of,
    number,
    per_level,
    plain_settings,
    positive,
    read_json_settings,
    square_side,
    text,
    three,
    thresholds,
)
from objdet.errors import CheckpointError
from objdet.specs import RCNN, Anchors, Fit, MaskHead, Pooler, Preprocess, RetinaNet, Stretch

_CONFIG_FORM = (
    '"defaults", or a dict or a .json file of the arguments that you gave the model, such as '
    '{"min_size": 600}'
)
_NO_CONFIG = (
    "a torchvision file records neither its input size, its anchors nor its normalisation. Say how "
    'you built the model: config={"weights": "DEFAULT"} if from COCO weights, or config="defaults" '
    "if not, where you changed only the classes. Otherwise add the constructor's other arguments, "
    'in a dict or a .json file, as in config={"weights": "DEFAULT", "min_size": 600, '
    '"image_mean": [0.5, 0.5, 0.5]}. On the command line: --config defaults, or '
    '--config \'{"weights": "DEFAULT"}\''
)
_STAGES = [f"backbone.body.layer{stage}" for stage in range(1, 5)]
_LEVEL_NAMES = ("0", "1", "2", "3", "pool")
# Arguments that serve training alone, or whose effect shows in the tensors.
_WAIVED = (
    "backbone num_classes progress weights_backbone pretrained_backbone trainable_backbone_layers "
    "_skip_resize"
)
_WAIVED_FOR_RETINANET = "head proposal_matcher fg_iou_thresh bg_iou_thresh"
_WAIVED_FOR_RCNN = (
    "rpn_head box_head box_predictor mask_head mask_predictor rpn_pre_nms_top_n_train "
    "rpn_post_nms_top_n_train rpn_fg_iou_thresh rpn_bg_iou_thresh rpn_batch_size_per_image "
    "rpn_positive_fraction box_fg_iou_thresh box_bg_iou_thresh box_batch_size_per_image "
    "box_positive_fraction"
)
# The arguments that are objects, and the attributes that hold what each was built with.
_OBJECTS = {
    "anchor_generator": ("sizes", "aspect_ratios"),
    "roi_pool": (
        "featmap_names",
        "output_size",
        "sampling_ratio",
        "canonical_scale",
        "canonical_level",
    ),
}
_USUAL_EPS = 1e-5


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    arguments = read_json_settings(hints.config, _CONFIG_FORM)
    config = Section({name: _as_data(name, value) for name, value in arguments.items()})
    config.waive(_WAIVED)
    tensors = checkpoint.tensors
    backbone = resnet(tensors, "backbone.body.conv1", _STAGES)
    is_dense = any(key.startswith("head.") for key in tensors)
    spec = zoo_spec(f"{'retinanet' if is_dense else 'mask_rcnn'}_resnet50_torchvision")
    network: RCNN | RetinaNet
    if isinstance(spec.network, RetinaNet):
        network = _retinanet(tensors, config, spec.network.replace(backbone=backbone))
    else:
        assert isinstance(spec.network, RCNN)
        network = _rcnn(tensors, config, spec.network.replace(backbone=backbone))
    prefix, stock = "" if is_dense else "box_", spec.thresholds
    spec = spec.replace(
        network=network,
        preprocess=_preprocess(config, spec.preprocess),
        thresholds=thresholds(
            config.get(f"{prefix}score_thresh", fraction, stock.eval_min_score),
            config.get(f"{prefix}nms_thresh", fraction, stock.iou_threshold),
            config.get(f"{prefix}detections_per_img", count, stock.max_detections),
        ),
        norm_eps=config.get("norm_eps", fraction, _norm_eps(tensors, _is_from_coco(config))),
    )
    config.finish()
    if hints.config is None:  # Asked last, since no config helps a network that objdet lacks.
        raise CheckpointError(_NO_CONFIG)
    return Recipe(
        spec,
        Sources.all(
            over_defaults(hints.config, "torchvision"),
            architecture=f"the tensors' shapes (BatchNorm epsilon {spec.norm_eps:g})",
        ),
    )


def read_as_zoo_model(checkpoint: Checkpoint, _: Hints, zoo: Recipe) -> Recipe:
    norm_eps = _norm_eps(checkpoint.tensors, is_from_coco=True)
    return replace(zoo, spec=zoo.spec.replace(norm_eps=norm_eps))


def _as_data(name: object, value: Any) -> Any:
    """An argument as JSON would give it, if it is a live AnchorGenerator or MultiScaleRoIAlign."""
    for kind, attributes in _OBJECTS.items():
        if str(name).endswith(kind) and all(hasattr(value, key) for key in attributes):
            return plain_settings({key: getattr(value, key) for key in attributes})
    return value


def _is_from_coco(config: Section) -> bool:
    """Every set of `weights` that these constructors take is COCO's."""
    return any([config.get("weights", bool, False), config.get("pretrained", flag, False)])


def _norm_eps(tensors: Mapping[str, Tensor], is_from_coco: bool) -> float:
    """torchvision sets 0 when it puts COCO weights in a first-version model, and only then."""
    is_second_version = "backbone.fpn.inner_blocks.0.1.weight" in tensors
    is_frozen = "backbone.body.bn1.num_batches_tracked" not in tensors
    if is_from_coco and is_frozen and not is_second_version and not _needs_eps(tensors):
        return 0.0
    return _USUAL_EPS


def _needs_eps(tensors: Mapping[str, Tensor]) -> bool:
    """Whether a channel would blow up without an epsilon, so that the backbone never ran that way.

    In torchvision's first ImageNet ResNet-50, on which its COCO models stand, the channels with a
    variance below the epsilon are dead: their weights are under 0.007.
    """
    for key, variance in tensors.items():
        weight = tensors.get(key.removesuffix("running_var") + "weight")
        if key.endswith("running_var") and weight is not None and weight.shape == variance.shape:
            is_loud = (variance.float() < _USUAL_EPS) & (weight.float().abs() > 0.05)
            if is_loud.any() or (variance == 0).any():
                return True
    return False


def _preprocess(config: Section, stock: Preprocess) -> Preprocess:
    def shorter(value: Any) -> int:
        # Of several training sizes, inference takes the last.
        return input_side(value[-1] if isinstance(value, list) and value else value)

    size: Fit | Stretch = Fit(
        shorter=config.get("min_size", shorter, 800),
        longer=config.get("max_size", count, 1333),
        rounding="floor",
    )
    if fixed := config.get("fixed_size", list_of(input_side, 2), ()):
        size = Stretch(width=fixed[0], height=fixed[1])
    mean = config.get("image_mean", three(number), ())
    std = config.get("image_std", three(positive), ())
    orders = {"rgb": "rgb", "RGB": "rgb", "bgr": "bgr", "BGR": "bgr"}
    return stock.replace(
        size=size,
        channels=config.choose("channels", orders, "rgb"),
        mean=[255 * value for value in mean] or stock.mean,
        std=[255 * value for value in std] or stock.std,
        pad_to=config.get("size_divisible", _divisor, stock.pad_to),
    )


def _divisor(value: Any) -> int:
    if count(value) > LARGEST:
        raise ValueError(f"it must be at most {LARGEST}")
    return int(value)


def _rcnn(tensors: Mapping[str, Tensor], config: Section, stock: RCNN) -> RCNN:
    assert stock.mask_head is not None
    _check_levels(tensors, 4)
    config.waive(_WAIVED_FOR_RCNN)
    config.require(rpn_score_thresh=0)
    for key in tensors:
        is_norm = key.endswith(".1.weight") and tensors[key].ndim == 1
        if is_norm and key.replace("weight", "running_var") not in tensors:
            raise CheckpointError(f"{key} is GroupNorm or the like, which objdet does not run")
    channels = (*_widths(tensors, "backbone.fpn.inner_blocks.", 4), stock.neck.channels)[0]
    convs = _widths(tensors, "roi_heads.box_head.", 4)
    # A head with no such layers keeps the stock ones, so that the missing tensor is named.
    linears = _widths(tensors, "roi_heads.box_head.", 2) or stock.box_head.linears
    tower = _widths(tensors, "rpn.head.conv.", 4) or stock.rpn.convs
    mask_head: MaskHead | None = None
    if any(key.startswith("roi_heads.mask_") for key in tensors):
        mask_head = stock.mask_head.replace(
            pooler=_pooler(config, "mask_roi_pool", stock.mask_head.pooler),
            convs=_widths(tensors, "roi_heads.mask_head.", 4),
            upsample_channels=shape(tensors, "roi_heads.mask_predictor.conv5_mask.weight")[1],
        )
    per_cell = shape(tensors, "rpn.head.cls_logits.weight")[0]
    generator = config.spelling("rpn_anchor_generator", "anchor_generator")
    proposals = stock.rpn.replace(
        anchors=_anchors(config, generator, stock.rpn.anchors, per_cell),
        convs=tower,
        top_k=config.get("rpn_pre_nms_top_n_test", count, 1000),
        iou_threshold=config.get("rpn_nms_thresh", fraction, 0.7),
        count=config.get("rpn_post_nms_top_n_test", count, 1000),
    )
    weights = config.get("bbox_reg_weights", list_of(positive, 4), (10, 10, 5, 5))
    coder = stock.box_head.coder.replace(scale=[1 / weight for weight in weights])
    pooler = _pooler(config, "box_roi_pool", stock.box_head.pooler)
    return stock.replace(
        neck=stock.neck.replace(channels=channels),
        rpn=proposals,
        box_head=stock.box_head.replace(convs=convs, linears=linears, coder=coder, pooler=pooler),
        mask_head=mask_head,
    )


def _retinanet(tensors: Mapping[str, Tensor], config: Section, stock: RetinaNet) -> RetinaNet:
    _check_levels(tensors, 3)
    config.waive(_WAIVED_FOR_RETINANET)
    channels, inputs = shape(tensors, "backbone.fpn.extra_blocks.p6.weight")[:2]
    neck = stock.neck.replace(
        channels=channels, extra_from="output" if inputs == channels else "backbone"
    )
    per_cell = shape(tensors, "head.regression_head.bbox_reg.weight")[0] // 4
    return stock.replace(
        neck=neck,
        anchors=_anchors(config, "anchor_generator", stock.anchors, per_cell),
        tower=_widths(tensors, "head.classification_head.conv.", 4),
        top_k=config.get("topk_candidates", count, 1000),
    )


def _pooler(config: Section, argument: str, stock: Pooler) -> Pooler:
    def levels(value: Any) -> int:
        # torchvision passes over a name that the pyramid lacks.
        names = set(list_of(text)(value)) & set(_LEVEL_NAMES)
        if not names or names != set(_LEVEL_NAMES[: len(names)]):
            raise ValueError('it must be consecutive levels, from "0" on')
        return len(names)

    pool = config.section(argument, optional=True)
    scale = pool.get("canonical_scale", positive, 224.0)
    return stock.replace(
        size=pool.get("output_size", square_side, stock.size),
        sampling_ratio=pool.get("sampling_ratio", lambda n: layer_count(max(number(n), 0)), 2),
        levels=pool.get("featmap_names", levels, stock.levels),
        finest_size=scale * 2.0 ** (2 - pool.get("canonical_level", layer_count, 4)),
    )


def _anchors(config: Section, argument: str, stock: Anchors, per_cell: int) -> Anchors:
    generator = config.section(argument, optional=True)
    anchors = stock.replace(
        sizes=generator.get("sizes", per_level(5), stock.sizes),
        ratios=generator.get("aspect_ratios", per_level(5), stock.ratios),
    )
    return checked_anchors(anchors, per_cell, f"{argument}'s sizes and aspect_ratios")


def _check_levels(tensors: Mapping[str, Tensor], stock: int) -> None:
    levels = count_layers(tensors, "backbone.fpn.inner_blocks")
    if levels != stock:
        raise CheckpointError(
            f"its FPN reads {levels} stages (returned_layers), where torchvision's reads {stock}"
        )


def _widths(tensors: Mapping[str, Tensor], prefix: str, dimensions: int) -> tuple[int, ...]:
    """The outputs of each convolution (4 dimensions) or linear layer (2) under `prefix`."""
    keys = [key for key in tensors if key.startswith(prefix) and tensors[key].ndim == dimensions]
    return tuple(tensors[key].shape[0] for key in sorted(keys, key=lambda key: (len(key), key)))
