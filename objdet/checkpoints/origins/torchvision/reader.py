"""From a torchvision file and its constructor's arguments to a recipe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from objdet.checkpoints.configs.files import plain_settings, read_json_settings
from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import (
    count,
    flag,
    fraction,
    input_side,
    list_of,
    number,
    pixels,
    positive,
    three,
)
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.origins.torchvision import networks
from objdet.checkpoints.recipe import Hints, Recipe, Sources, over_defaults, thresholds, zoo_spec
from objdet.checkpoints.shapes import resnet
from objdet.errors import CheckpointError
from objdet.specs import RCNN, Fit, Preprocess, RetinaNet, Stretch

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
# Arguments that serve training alone, or whose effect shows in the tensors.
_WAIVED = (
    "backbone num_classes progress weights_backbone pretrained_backbone trainable_backbone_layers "
    "_skip_resize"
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
# A BatchNorm weight well above that of any dead channel; see `_needs_eps`.
_LIVE_WEIGHT = 0.05


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    arguments = read_json_settings(hints.config, _CONFIG_FORM)
    config = Section({name: _as_data(name, value) for name, value in arguments.items()})
    config.waive(_WAIVED)
    tensors = checkpoint.tensors
    backbone = resnet(
        tensors,
        "backbone.body.conv1",
        _STAGES,
        networks.group_norm(tensors, "backbone.body.bn1", config),
    )
    is_dense = any(key.startswith("head.") for key in tensors)
    spec = zoo_spec(f"{'retinanet' if is_dense else 'mask_rcnn'}_resnet50_torchvision")
    network: RCNN | RetinaNet
    if isinstance(spec.network, RetinaNet):
        network = networks.retinanet(tensors, config, spec.network.replace(backbone=backbone))
    else:
        assert isinstance(spec.network, RCNN)
        network = networks.rcnn(tensors, config, spec.network.replace(backbone=backbone))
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
    # Both are read, so that neither counts as an unknown setting.
    weights, pretrained = config.get("weights", bool, False), config.get("pretrained", flag, False)
    return weights or pretrained


def _norm_eps(tensors: Mapping[str, Tensor], is_from_coco: bool) -> float:
    """torchvision sets 0 when it puts COCO weights in a first-version model, and only then."""
    norms = "backbone.fpn.inner_blocks.0.1.weight", "head.regression_head.conv.0.1.weight"
    is_second_version = any(key in tensors for key in norms)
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
            blows_up = (variance.float() < _USUAL_EPS) & (weight.float().abs() > _LIVE_WEIGHT)
            if blows_up.any() or (variance == 0).any():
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
        pad_to=config.get("size_divisible", pixels, stock.pad_to),
    )
