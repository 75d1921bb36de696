"""One ONNX graph from a resized image to its detections. docs/export.md describes the file."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdet import specs
from objdet.checkpoints.parts import ModelParts
from objdet.detector import Detector
from objdet.errors import ObjdetError, first_line, import_extra
from objdet.export.operators import OPSET, onnx_ops
from objdet.files.atomic import write_file
from objdet.files.paths import expand_home
from objdet.models.base import Request
from objdet.ops.resize import resized_size, with_border
from objdet.options import choose_thresholds
from objdet.runtime.build import plain_engine

FORMAT_VERSION = 1


class _Graph(nn.Module):
    def __init__(self, parts: ModelParts, thresholds: specs.Thresholds) -> None:
        super().__init__()
        engine = plain_engine(parts)
        self.network, self.normalise = engine.network, engine.normalise
        self.spec, self.thresholds = parts.spec, thresholds
        anchors = parts.spec.network.anchor_spec
        self.ops = onnx_ops(parts.spec.classes, len(anchors.strides) if anchors else 0)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        size = _pair(image.shape[1], image.shape[0])
        image = with_border(image, self.spec.preprocess)
        height, width, _ = image.shape
        step, limits = self.spec.preprocess.pad_to, self.thresholds
        extra_x, extra_y = ((side + step - 1) // step * step - side for side in (width, height))
        left = top = 0
        if isinstance(rule := self.spec.preprocess.size, specs.Letterbox):
            left, top = extra_x // 2, extra_y // 2
            margins = 0, 0, left, extra_x - left, top, extra_y - top
            batch = self.normalise(F.pad(image, margins, value=rule.fill))[None]
        else:
            batch = F.pad(self.normalise(image)[None], (0, 0, 0, extra_x, 0, extra_y))
        corner = _pair(left, top)
        request = Request(
            _pair(width, height)[None],
            torch.full((self.spec.classes,), limits.min_score),
            torch.tensor(limits.eval_min_score),
            torch.tensor(limits.iou_threshold),
            validation=limits.validation,
        )
        output = self.network(batch, request, limits.max_detections, self.ops)

        boxes = torch.minimum((output.boxes - corner.repeat(2)).clamp(min=0), size.repeat(2))
        keep = output.scores[0] > limits.min_score
        if self.spec.drop_empty:
            keep = keep & (boxes[0, :, 2:] > boxes[0, :, :2]).all(1)
        slots = keep.nonzero()[:, 0]
        fields = output._replace(max_activation=None, boxes=boxes)._asdict()
        return {name: field[0, slots] for name, field in fields.items() if field is not None}


def _pair(x: int, y: int) -> Tensor:
    """Either may be symbolic."""
    return torch.stack([torch.full((), side, dtype=torch.float32) for side in (x, y)])


def export_onnx(
    model: Detector,
    path: str | PathLike[str],
    *,
    min_score: float | None = None,
    iou_threshold: float | None = None,
    max_detections: int | None = None,
) -> None:
    """Write a model in fp32, with these thresholds built in."""
    parts, path = model.parts, expand_home(path)
    preprocess = parts.spec.preprocess
    is_stretched = isinstance(preprocess.size, specs.Stretch) and preprocess.canvas == (1, 1)
    if isinstance(parts.spec.network, specs.Transformers) and not is_stretched:
        raise ObjdetError(
            f"{parts.name} cannot be exported: of transformers' models, only those can whose "
            "image processor resizes to a fixed height and width, with no padding"
        )
    if path.suffix.lower() != ".onnx":
        raise ObjdetError(f"cannot export to {path}: the name must end in .onnx")
    thresholds = choose_thresholds(model.thresholds, min_score, iou_threshold, max_detections)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The exporter may import ONNX Runtime.
    import_extra("onnxscript", "onnx", "exporting to ONNX")

    graph = _Graph(parts, thresholds).eval()
    example = torch.zeros(*resized_size(preprocess, 480, 640), 3, dtype=torch.uint8)
    free = {} if isinstance(preprocess.size, specs.Stretch) else {0: "height", 1: "width"}
    with torch.no_grad(), _quietly(), _naming_failures(parts.name):
        names = ["boxes", "scores", "classes"] + ["masks"] * model.has_masks
        names += ["mask_scores"] * parts.spec.network.scores_masks
        program = torch.onnx.export(
            graph,
            (example,),
            input_names=["image"],
            output_names=names,
            dynamic_shapes=[free],
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten._is_all_true.default: _is_all_true},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, which hold local paths.
    program.model.metadata_props.update(_metadata(parts, thresholds))
    write_file(path, program.model_proto.SerializeToString(), "export")


def _is_all_true(flags: Any) -> Any:
    """transformers' checks of shapes use it, and the exporter lacks it."""
    onnx = import_extra("onnxscript", "onnx", "exporting to ONNX")
    least = onnx.opset18.ReduceMin(onnx.opset18.Cast(flags, to=onnx.INT32.dtype), keepdims=0)
    return onnx.opset18.Cast(least, to=onnx.BOOL.dtype)


def _metadata(parts: ModelParts, thresholds: specs.Thresholds) -> dict[str, str]:
    spec = parts.spec
    fields = {
        "format_version": FORMAT_VERSION,
        "name": parts.name,
        "labels": parts.labels,
        "resize": spec.preprocess.model_dump(include={"size", "filter"}),
        "thresholds": thresholds.model_dump(exclude={"eval_min_score", "validation"}),
    }
    if layout := spec.network.mask_layout:
        fields["masks"] = layout._asdict()
    return {key: json.dumps(value) for key, value in fields.items()}


@contextmanager
def _naming_failures(name: str) -> Iterator[None]:
    """transformers' own forwards may do what no graph can."""
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise ObjdetError(f"{name} cannot be exported: {reason}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecated calls, and of optional packages that are absent."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
