"""The mask prototypes' network, with its transposed convolution folded into the next one."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from objdet.checkpoints.origins.ultralytics.convolutions import Filters, bias_of, read_filters
from objdet.checkpoints.origins.ultralytics.tree import Module
from objdet.checkpoints.origins.ultralytics.writer import GraphWriter, Map, channels_of, tensors_of
from objdet.specs.graph import AppendOnes
from objdet.specs.yolo import Branch, Prototypes

# One would do, but convolutions are fastest on channels in eights.
_ONES = 8


def read_prototypes(
    proto: Module, channels: Sequence[int], strides: Sequence[int], coefficients: tuple[Branch, ...]
) -> tuple[Prototypes, dict[str, Tensor]]:
    """`channels` and `strides` are the levels'."""
    if proto.kind not in ("Proto", "Proto26"):
        proto.refuse("makes prototypes in another way")
    fuses_levels = proto.kind == "Proto26"
    extras = ["feat_refine", "feat_fuse", "semseg"] if fuses_levels else []
    coarse, enlarge, fine, last = proto.parts("cv1 upsample cv2 cv3", extras)
    writer = GraphWriter(channels if fuses_levels else channels[:1])
    x = _fused_levels(writer, proto, strides) if fuses_levels else writer.inputs[0]
    x = writer.convolve(x, _keeping_size(coarse, 3))
    x = writer.write(
        AppendOnes(reads=(writer.value_of(x),), channels=_ONES), channels_of(x) + _ONES
    )
    x = writer.convolve(x, _folded(enlarge, _keeping_size(fine, 3)))
    graph, tensors = writer.finish([x], "protonet.layers")
    output = _keeping_size(last, 1)
    counts = {branch[-1].outputs for branch in coefficients}
    if 4 * output.spec.inputs != channels_of(x) or counts != {output.spec.outputs}:
        last.refuse("does not fit its input or the mask coefficients")
    spec = Prototypes(
        graph=graph, output=output.spec, reach=2 + fuses_levels, coefficients=coefficients
    )
    return spec, tensors | tensors_of(["protonet.output"], [output])


def _fused_levels(writer: GraphWriter, proto: Module, strides: Sequence[int]) -> Map:
    refiners, fuse = proto.parts("feat_refine feat_fuse", proto.children)
    if len(refiners.children) != len(strides) - 1:
        refiners.refuse("does not have a part for each level")
    x = writer.inputs[0]
    for level, refiner in enumerate(refiners.children.values(), 1):
        (refined,) = writer.convolve(writer.inputs[level], _keeping_size(refiner, 1))
        enlarged = writer.value_of((refined._replace(zoom=strides[level] // strides[0]),))
        x = writer.add((refined._replace(value=enlarged),), x)
    return writer.convolve(x, _keeping_size(fuse, 3))


def _keeping_size(module: Module, kernel: int) -> Filters:
    filters = read_filters(module)
    if filters.spec.kernel != kernel or not filters.spec.keeps_cells:
        module.refuse(f"is not a plain {kernel} x {kernel} convolution")
    return filters


def _folded(enlarge: Module, fine: Filters) -> Filters:
    """A 2 x 2 transposed convolution and the 3 x 3 one after it, as one with 40% of the work.

    Along an axis, pixels 2i - 1 and 2i both depend on the cells i - 1 and i alone. So a padded
    2 x 2 convolution gives the four pixels around each corner. The transposed convolution's bias
    must be zero in the padding too, so it becomes the weight of an input channel of ones.
    """
    if enlarge.kind != "ConvTranspose2d":
        enlarge.refuse("stands where a ConvTranspose2d should")
    enlarge.require(stride=(2, 2), padding=(0, 0), output_padding=(0, 0), dilation=(1, 1), groups=1)
    middle = fine.spec.inputs
    first = enlarge.tensor("weight", -1, middle, 2, 2)
    of_ones = first.new_zeros(_ONES, middle, 2, 2)
    of_ones[0] = bias_of(enlarge, middle)[:, None, None]
    first = torch.cat([first, of_ones])

    weight = first.new_zeros(2, 2, fine.spec.outputs, len(first), 2, 2)
    for y, x, down, across in product(range(2), range(2), range(3), range(3)):
        # The pixel that this tap reads, counted from the first of cell i - 1.
        (cell_y, part_y), (cell_x, part_x) = divmod(y + down, 2), divmod(x + across, 2)
        through = fine.weight[..., down, across] @ first[..., part_y, part_x].T
        weight[y, x, ..., cell_y, cell_x] += through
    spec = fine.spec.replace(inputs=len(first), outputs=4 * fine.spec.outputs, kernel=2, padding=1)
    return Filters(spec, weight.flatten(0, 2), fine.bias.repeat(4))
