"""The parts that MMDetection's detectors share. Each default is that of upstream's class."""

from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import (
    count,
    flag,
    fraction,
    layer_count,
    list_of,
    number,
    positive,
    square_side,
    text,
)
from objdet.checkpoints.recipe import thresholds
from objdet.specs import FPN, Anchors, BoxCoder, Norm, SoftNms, Thresholds
from objdet.specs.base import Activation

_NORMS = {
    **dict.fromkeys(("BN", "BN2d", "BatchNorm2d", "SyncBN", "MMSyncBN"), "batch"),
    **dict.fromkeys(("GN", "GroupNorm"), "group"),
}
_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "Swish": "silu",
    "ReLU": "relu",
    "ReLU6": "relu6",
    "LeakyReLU": "leaky_relu",
    "HSwish": "hardswish",
    "Mish": "mish",
    "GELU": "gelu",
}


def part(parent: Section, key: str, *types: str) -> Section:
    """A module's settings, without those that serve training or restate its input's shape."""
    return checked_part(parent.section(key), *types)


def checked_part(section: Section, *types: str) -> Section:
    section.one_of("type", *types)
    section.waive("init_cfg pretrained train_cfg in_channels loss_bbox loss_mask reg_decoded_bbox")
    return section


def norm(module: Section) -> Norm | None:
    module.waive("norm_cfg")
    if "norm_cfg" not in module:
        return None
    settings = module.section("norm_cfg")
    settings.waive("requires_grad momentum")
    settings.require(affine=True, track_running_stats=True)
    kind = settings.choose("type", _NORMS, "BN")
    found = Norm.model_validate({"kind": kind, "eps": settings.get("eps", fraction, 1e-5)})
    return found.replace(groups=settings.get("num_groups", count)) if kind == "group" else found


def activation(module: Section, default: Activation) -> Activation:
    module.waive("act_cfg")
    if "act_cfg" not in module:
        return "none" if module.is_none("act_cfg") else default
    settings = module.section("act_cfg")
    settings.waive("inplace")
    if (kind := settings.choose("type", _ACTIVATIONS)) != "leaky_relu":
        return kind
    slopes: dict[float, Activation] = {0.1: "leaky_relu", 0.01: "leaky_relu_0.01"}
    return settings.choose("negative_slope", slopes, 0.01)


def neck(model: Section) -> FPN:
    fpn = part(model, "neck", "FPN")
    fpn.require(end_level=-1, conv_cfg=None, act_cfg=None)
    outputs = {tuple(range(first, 4)): first for first in range(4)}
    first = model.section("backbone").choose("out_indices", outputs, (0, 1, 2, 3))
    first += fpn.one_of("start_level", *range(4 - first), default=0)
    on_inputs = fpn.get("extra_convs_on_inputs", flag, True)
    sources = {
        False: "subsample",
        True: "backbone" if on_inputs else "output",
        "on_input": "backbone",
        "on_lateral": "lateral",
        "on_output": "output",
    }
    return FPN().replace(
        first_stage=first,
        channels=fpn.get("out_channels", count),
        upsample=upsample_mode(fpn),
        extra_levels=fpn.one_of("num_outs", *range(4 - first, 9 - first)) - (4 - first),
        extra_from=fpn.choose("add_extra_convs", sources, False),
        extra_relu=fpn.get("relu_before_extra_convs", flag, False),
        norm=norm(fpn),
        lateral_norm=not (fpn.get("no_norm_on_lateral", flag, False) and "norm_cfg" in fpn),
    )


def upsample_mode(neck: Section) -> str:
    upsample = neck.section("upsample_cfg", optional=True)
    upsample.require(align_corners=False, scale_factor=2)
    return upsample.one_of("mode", "nearest", "bilinear", default="nearest")


def anchors(head: Section, neck: FPN) -> Anchors:
    generator = part(head, "anchor_generator", "AnchorGenerator")
    generator.require(centers=None)
    generator.waive("use_box_type")
    levels = 4 - neck.first_stage + neck.extra_levels
    strides = generator.get("strides", list_of(square_side, levels))
    bases = generator.get("base_sizes", list_of(positive, levels), strides)
    if "scales" in generator:
        generator.require(octave_base_scale=None, scales_per_octave=None)
        scales = generator.get("scales", list_of(positive))
    else:
        generator.waive("scales")
        octave = generator.get("octave_base_scale", positive)
        steps = generator.get("scales_per_octave", lambda value: layer_count(count(value)))
        scales = tuple(octave * 2 ** (step / steps) for step in range(steps))
    shift = generator.get("center_offset", fraction, 0.0)
    offsets = {round(shift * base / stride, 9) for base, stride in zip(bases, strides, strict=True)}
    if len(offsets) > 1:
        generator.refuse("center_offset", "it needs base_sizes in proportion to strides")
    return Anchors(
        strides=strides,
        sizes=tuple(tuple(base * scale for scale in scales) for base in bases),
        ratios=(generator.get("ratios", list_of(positive)),),
        outer_loop="ratio" if generator.get("scale_major", flag, True) else "size",
        offset=offsets.pop(),
    )


def coder(head: Section, default: BoxCoder, min_side: float | None = None) -> BoxCoder:
    """A head's box coder. `default` has the scale for a head that names none."""
    default = default.replace(cap="both", min_side=min_side)
    if "bbox_coder" not in head:
        return default
    settings = part(head, "bbox_coder", "DeltaXYWHBBoxCoder")
    settings.require(add_ctr_clamp=False)
    settings.waive("ctr_clamp use_box_type")
    return default.replace(
        scale=settings.get("target_stds", list_of(positive, 4), (1, 1, 1, 1)),
        shift=settings.get("target_means", list_of(number, 4), (0, 0, 0, 0)),
        clip=settings.get("clip_border", flag, True),
    )


def require_sigmoid(head: Section) -> None:
    if "loss_cls" in head:
        loss = head.section("loss_cls")
        loss.one_of("use_sigmoid", True, default=False)
        loss.waive_rest()


def dense_min_side(test: Section) -> float | None:
    # Any other size would be in the photo's pixels, which the network does not know.
    return test.choose("min_bbox_size", {0: 0.0, -1: None}, -1)


def nms_threshold(test: Section) -> float:
    nms = _nms(test, "nms")
    nms.require(score_threshold=0)
    return nms.get(nms.spelling("iou_threshold", "iou_thr"), fraction)


def _nms(test: Section, *types: str) -> Section:
    nms = test.section("nms")
    nms.one_of("type", *types, default="nms")
    nms.require(class_agnostic=False, offset=0, max_num=-1)
    nms.waive("split_thr")
    return nms


def final_thresholds(test: Section) -> tuple[Thresholds, SoftNms | None]:
    nms, soft = _nms(test, "nms", "soft_nms"), None
    if nms.get("type", text, "nms") == "nms":
        iou_threshold = nms_threshold(test)
    else:
        iou_threshold = nms.get(nms.spelling("iou_threshold", "iou_thr"), fraction, 0.3)
        soft = SoftNms().replace(
            method=nms.one_of("method", "linear", "gaussian", "naive", default="linear"),
            sigma=nms.get("sigma", positive, 0.5),
            min_score=nms.get("min_score", fraction, 0.001),
        )
    min_score, most = test.get("score_thr", fraction, 0.0), test.get("max_per_img", count)
    return thresholds(min_score, iou_threshold, most), soft
