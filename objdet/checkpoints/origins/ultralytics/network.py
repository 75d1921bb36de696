"""From a model's module tree to a spec and its tensors."""

from collections.abc import Sequence

from torch import Tensor

from objdet.checkpoints.origins.ultralytics.blocks import write_block
from objdet.checkpoints.origins.ultralytics.convolutions import (
    CONVOLUTIONS,
    read_chain,
    read_filters,
)
from objdet.checkpoints.origins.ultralytics.geometry import output_strides
from objdet.checkpoints.origins.ultralytics.prototypes import read_prototypes
from objdet.checkpoints.origins.ultralytics.tree import Module
from objdet.checkpoints.origins.ultralytics.writer import GraphWriter, Map, channels_of, tensors_of
from objdet.errors import CheckpointError
from objdet.specs.graph import Convolve
from objdet.specs.yolo import Branch, Yolo

_HEADS = ("Detect", "Segment", "Segment26")
_OTHER_HEADS = {
    "a pose model": "Pose Pose26",
    "a model of oriented boxes": "OBB OBB26",
    "a classifier": "Classify",
    "a depth model": "Depth",
    "a semantic segmentation model": "SemanticSegment",
    "an open-vocabulary model": "WorldDetect YOLOEDetect YOLOESegment YOLOESegment26",
    "an RT-DETR": "RTDETRDecoder",
    "a YOLOv10": "v10Detect",
}
SUPPORTED = "objdet runs YOLOv5u, YOLOv8, YOLO11 and YOLO26, for detection and segmentation"
_ONE_TO_ONE = "one2one_"
# Joining a map with itself doubles its parts, which a short file could do without end.
_MOST_JOINED = 1_000


def read_network(root: Module) -> tuple[Yolo, int, dict[str, Tensor]]:
    """The spec, the number of classes and the tensors. Pixels go in from 0 to 255."""
    (sequence,) = root.parts("model", optional=root.children)
    if not sequence.children:
        root.refuse("has no layers")
    *layers, head = sequence.children.values()
    if head.kind not in _HEADS:
        kinds = [what for what, names in _OTHER_HEADS.items() if head.kind in names.split()]
        what = next(iter(kinds), "a model of another kind")
        raise CheckpointError(f"it is {what}, with the head {head.kind[:100]}; {SUPPORTED}")
    root.parts("model", optional=["criterion"])
    is_plain = layers and layers[0].kind in CONVOLUTIONS
    if is_plain and (channels := read_filters(layers[0]).spec.inputs) != 3:
        raise CheckpointError(f"it takes {channels}-channel images, and objdet's have 3")

    writer = GraphWriter([3])
    outputs: list[Map] = []
    for layer in layers:
        inputs = _inputs_of(layer, outputs, writer.inputs[0])
        if layer.kind == "Concat":
            layer.parts("")
            layer.require(d=1)
            if sum(map(len, inputs)) > _MOST_JOINED:
                layer.refuse(f"joins more than {_MOST_JOINED} maps")
            outputs.append(sum(inputs, ()))
        elif len(inputs) == 1:
            outputs.append(write_block(writer, layer, inputs[0]))
        else:
            layer.refuse("is a block of another architecture, with several inputs")
    return _with_head(writer, head, _inputs_of(head, outputs, writer.inputs[0]))


def _inputs_of(layer: Module, outputs: Sequence[Map], image: Map) -> list[Map]:
    sources = layer.setting("f")
    sources = sources if isinstance(sources, list | tuple) else [sources]
    if not outputs and sources == [-1]:
        return [image]
    if not sources or not all(
        type(n) is int and -len(outputs) <= n < len(outputs) for n in sources
    ):
        layer.refuse(f"reads the layers {sources!r}")
    return [outputs[source] for source in sources]


def _with_head(
    writer: GraphWriter, head: Module, levels: Sequence[Map]
) -> tuple[Yolo, int, dict[str, Tensor]]:
    # YOLO26 has two heads. Fusing may have removed the ordinary one, which is the more accurate.
    prefix = "" if "cv2" in head.children else _ONE_TO_ONE
    names = ["cv2", "cv3"] if head.kind == "Detect" else ["cv2", "cv3", "cv4"]
    others = ["dfl", *names, *(_ONE_TO_ONE + name for name in names), *["proto"] * (len(names) - 2)]
    boxes, classifiers, *masks = head.parts(" ".join(prefix + name for name in names), others)
    classes, bins = head.get("nc", int), head.get("reg_max", int)
    strides = tuple(int(stride) for stride in head.tensor("stride", len(levels)).tolist())
    channels = [channels_of(level) for level in levels]

    branches = zip(_for_each_level(classifiers, channels), levels, strict=True)
    logits = [write_block(writer, branch, level) for branch, level in branches]
    chains = map(read_chain, classifiers.children.values())
    last = [filters.spec for chain in chains for filters in chain[-1:]]
    if [conv.outputs for conv in last if conv.keeps_cells] != [classes] * len(levels):
        classifiers.refuse(f"does not give {classes} classes")
    _scale_pixels(writer)
    body, tensors = writer.finish([*levels, *logits], "body.layers")
    if output_strides(body) != [*strides, *strides] or list(strides) != sorted(set(strides)):
        head.refuse(f"has the strides {list(strides)}, unlike its levels")
    box_branches, box_tensors = _branches(boxes, channels, 4 * bins, "boxes")
    spec = Yolo(body=body, strides=strides, boxes=box_branches, bins=bins, one_to_one=bool(prefix))
    tensors |= box_tensors
    if masks:
        (proto,) = head.parts("proto", head.children)
        branches_of_masks, mask_tensors = _branches(
            masks[0], channels, head.get("nm", int), "coefficients"
        )
        prototypes, proto_tensors = read_prototypes(proto, channels, strides, branches_of_masks)
        spec, tensors = spec.replace(prototypes=prototypes), tensors | mask_tensors | proto_tensors
    return spec, classes, tensors


def _scale_pixels(writer: GraphWriter) -> None:
    """Move the division by 255 into the weights, since bytes are exact even in 16 bits."""
    readers = [node for node in writer.nodes if 0 in node.reads]
    if not all(isinstance(node, Convolve) for node in readers):
        raise CheckpointError("its first layer is not a convolution")
    for number, node in enumerate(node for node in writer.nodes if isinstance(node, Convolve)):
        if node.reads[0] == 0:
            filters = writer.filters[number]
            writer.filters[number] = filters._replace(weight=filters.weight / 255)


def _for_each_level(holder: Module, channels: Sequence[int]) -> list[Module]:
    if len(holder.children) != len(channels):
        holder.refuse("does not have a branch for each level")
    return list(holder.children.values())


def _branches(
    holder: Module, channels: Sequence[int], outputs: int, path: str
) -> tuple[tuple[Branch, ...], dict[str, Tensor]]:
    """As `Tower`s hold them."""
    branches = []
    tensors: dict[str, Tensor] = {}
    for level, module in enumerate(_for_each_level(holder, channels)):
        chain = read_chain(module)
        branch = tuple(filters.spec for filters in chain)
        widths = [channels[level], *(conv.outputs for conv in branch)]
        fits = widths == [*(conv.inputs for conv in branch), outputs]
        if not (branch and fits and all(conv.keeps_cells for conv in branch)):
            module.refuse("is not a chain of plain convolutions that fits its level")
        names = [f"{path}.{level}.convs.{number}" for number in range(len(chain) - 1)]
        tensors |= tensors_of([*names, f"{path}.{level}.output"], chain)
        branches.append(branch)
    return tuple(branches), tensors
