"""What the rest of objdet may ask about a network, so that it never asks which family it is."""

from typing import Literal, NamedTuple, TypeVar

from objdet.specs.backbones import Backbone
from objdet.specs.base import Spec
from objdet.specs.parts import Anchors
from objdet.specs.preprocess import Preprocess

T = TypeVar("T")


class MaskLayout(NamedTuple):
    """What a network's mask grids span, and the value from which a pixel is in the mask."""

    spans: Literal["image", "box", "whole_pixel_box", "padded_image", "bordered_image"]
    threshold: float = 0.5


class Family(Spec):
    """A network's spec. `objdet.models` builds each `family`."""

    @property
    def name(self) -> str:
        """The family as the field writes it."""
        raise NotImplementedError

    @property
    def title(self) -> str:
        return " on ".join([self.name, *(backbone.title for backbone in self._parts(Backbone))])

    @property
    def uses_nms(self) -> bool:
        """If not, the original keeps overlapping boxes."""
        return True

    @property
    def anchor_spec(self) -> Anchors | None:
        return next(iter(self._parts(Anchors)), None)

    @property
    def mask_layout(self) -> MaskLayout | None:
        """None if it predicts no masks."""
        return None

    @property
    def scores_masks(self) -> bool:
        return False

    @property
    def depth(self) -> int:
        """How many blocks its fields ask for. Each has at least one tensor."""
        return sum(backbone.depth for backbone in self._parts(Backbone))

    def suits_openvino(self, in_fp32: bool) -> bool:
        """Whether OpenVINO measured faster than oneDNN's layers.

        It lacks Winograd's method, which gains most on wide 3 x 3 layers, and in fp32.
        """
        return False

    def check_input(self, preprocess: Preprocess) -> None:
        """Raise an `ObjdetError` if the network cannot run at that size."""

    def _parts(self, kind: type[T]) -> list[T]:
        return [value for _, value in self if isinstance(value, kind)]
