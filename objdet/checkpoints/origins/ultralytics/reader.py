"""From a `best.pt` to a recipe: which of its models to run, at what size, under what names."""

from collections.abc import Collection
from typing import Any

from objdet.checkpoints.configs.section import Section
from objdet.checkpoints.configs.values import input_side, list_of
from objdet.checkpoints.containers.reading import Checkpoint
from objdet.checkpoints.containers.unpickling import fields
from objdet.checkpoints.keys import Keys, Rule
from objdet.checkpoints.origins.ultralytics.network import SUPPORTED, read_network
from objdet.checkpoints.origins.ultralytics.tree import Module, is_plain
from objdet.checkpoints.recipe import Hints, Recipe, Sources
from objdet.errors import CheckpointError
from objdet.specs import Letterbox, ModelSpec, Preprocess, Thresholds

_DEFAULT_SIDE = 640
_SMALLEST_STEP = 32
_THRESHOLDS = Thresholds(
    min_score=0.25, eval_min_score=0.001, iou_threshold=0.7, max_detections=300
)


def read(checkpoint: Checkpoint, hints: Hints) -> Recipe:
    if hints.config is not None:
        raise CheckpointError("an Ultralytics file holds its own settings, so it takes no config=")
    root = _model(checkpoint)
    network, classes, tensors = read_network(root)
    arguments = Section(fields(checkpoint.extras.get("train_args")), "train_args")
    height, width = arguments.get("imgsz", _sides, (_DEFAULT_SIDE, _DEFAULT_SIDE))
    preprocess = Preprocess(
        size=Letterbox(height=height, width=width),
        filter="opencv",
        mean=(0, 0, 0),
        std=(1, 1, 1),
        pad_to=max(_SMALLEST_STEP, *network.strides),
    )
    iou_threshold = _THRESHOLDS.iou_threshold if network.uses_nms else 1
    evaluation = _THRESHOLDS.replace(
        min_score=_THRESHOLDS.eval_min_score, iou_threshold=iou_threshold, validation=True
    )
    spec = ModelSpec(
        network=network,
        preprocess=preprocess,
        classes=classes,
        thresholds=_THRESHOLDS,
        evaluation=evaluation,
    )
    defaults = "Ultralytics' defaults"
    sources = Sources.all(
        defaults,
        architecture="the pickled model",
        size="train_args.imgsz in the file" if "imgsz" in arguments else defaults,
    )
    names = _names(root.record.attributes.get("names"), classes)
    return Recipe(spec, sources, names=names, names_source="names in the file", tensors=tensors)


def keys_of(_: ModelSpec, __: Collection[str]) -> Keys:
    """The reader has already put the tensors under the network's own keys."""
    layers = ["body.layers.convs.#", "protonet.layers.convs.#", "protonet.output"]
    for branch in ("boxes", "coefficients"):
        layers += [f"{branch}.#.convs.#", f"{branch}.#.output"]
    return Keys([Rule(layer, layer.replace("#", "{}")) for layer in layers])


def _model(checkpoint: Checkpoint) -> Module:
    """While a run lasts, `ema` holds the averaged weights, which are the ones that it validates."""
    modules = checkpoint.modules
    root = Module(modules.get("ema") or modules.get("model") or next(iter(modules.values())), "")
    if root.kind.startswith("models.yolo."):
        raise CheckpointError(
            "it is from the old yolov5 repository, or from YOLOv7's or YOLOv9's; "
            f"{SUPPORTED}, trained with the ultralytics package"
        )
    if root.kind == "DistillationModel":
        raise CheckpointError("it is an unfinished distillation run; take the finished run's file")
    if checkpoint.extras.get("modelopt") is not None:
        raise CheckpointError("it is from quantisation-aware training, which objdet does not run")
    return root


def _sides(value: Any) -> tuple[int, int]:
    sides = list_of(input_side)(value if isinstance(value, list | tuple) else [value])
    if len(sides) not in (1, 2):
        raise ValueError("it must be a side, or a height and a width")
    return sides[0], sides[-1]


def _names(stored: Any, classes: int) -> tuple[str, ...]:
    if stored is None:
        return ()
    numbered = dict(enumerate(stored)) if isinstance(stored, list | tuple) else fields(stored)
    if not all(map(is_plain, [*numbered, *numbered.values()])):
        raise CheckpointError("its class names are neither text nor numbers")
    names = {str(number): str(name) for number, name in numbered.items()}
    if names.keys() != set(map(str, range(classes))):
        raise CheckpointError(f"it has {len(names)} names that do not number its {classes} classes")
    return tuple(names[str(number)] for number in range(classes))
