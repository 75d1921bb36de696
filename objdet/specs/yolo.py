"""The anchor-free YOLOs: v5u, v8, 11 and 26."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from objdet.specs.base import Spec
from objdet.specs.family import Family, MaskLayout
from objdet.specs.graph import Convolution, Graph

Branch = tuple[Convolution, ...]
# For OpenVINO to pay in fp32. YOLO26s has fewer, and YOLOv8s more.
_MOST_3X3_WEIGHTS = 3_000_000


class Prototypes(Spec):
    """Makes the prototypes at twice the finest level's resolution, and each level's coefficients.

    `graph` reads the first few levels. Its one output has a cell for each corner between the finest
    level's cells, which holds the features of the four pixels around that corner; `output` turns
    each pixel's into prototypes. A prototype depends on cells up to `reach` away.
    """

    graph: Graph
    output: Convolution
    reach: NonNegativeInt
    coefficients: tuple[Branch, ...]


class Yolo(Family):
    """`body` returns the levels, finest first, and then their class logits.

    Each level's branch in `boxes` gives four distances, each as a softmax over `bins` values or, if
    that is 1, as itself. A `one_to_one` head was trained to need no NMS.
    """

    family: Literal["yolo"] = "yolo"
    body: Graph
    strides: tuple[PositiveInt, ...]
    boxes: tuple[Branch, ...]
    bins: PositiveInt
    one_to_one: bool = False
    prototypes: Prototypes | None = None
    top_k: PositiveInt = 30_000

    @property
    def name(self) -> str:
        task = "segmentation" if self.prototypes else "detection"
        head = ", one-to-one head" if self.one_to_one else ""
        return f"anchor-free YOLO for {task}, strides {', '.join(map(str, self.strides))}{head}"

    @property
    def uses_nms(self) -> bool:
        return not self.one_to_one

    @property
    def mask_layout(self) -> MaskLayout | None:
        return MaskLayout("padded_image", 0.0) if self.prototypes else None

    @property
    def depth(self) -> int:
        return sum(node.kind == "convolve" for node in self.body.nodes)

    def suits_openvino(self, in_fp32: bool) -> bool:
        convs = [node.conv for node in self.body.nodes if node.kind == "convolve"]
        pairs = sum(c.inputs * c.outputs for c in convs if c.kernel == 3 and c.keeps_cells)
        return not in_fp32 or 9 * pairs < _MOST_3X3_WEIGHTS
