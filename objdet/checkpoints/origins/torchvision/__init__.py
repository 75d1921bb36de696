"""torchvision, whose files hold tensors and nothing else."""

from objdet.checkpoints.origin import Numbering, Origin
from objdet.checkpoints.origins.torchvision.keys import keys_of
from objdet.checkpoints.origins.torchvision.reader import read, read_as_zoo_model
from objdet.specs import ModelSpec, RetinaNet


def _numbering(spec: ModelSpec) -> Numbering:
    """Training takes each annotation's label as given. Only an R-CNN reserves 0."""
    if isinstance(spec.network, RetinaNet):
        return Numbering(first_id=0, optional_background=True)
    return Numbering(first_id=1, leading_background=True)


ORIGIN = Origin(
    name="torchvision",
    signature=r"backbone\.body\.|rpn\.head\.|head\.classification_head\.",
    refusals={
        r"roi_heads\.keypoint": "a Keypoint R-CNN",
        r"head\.regression_head\.bbox_ctrness": "an FCOS model",
        r"head\.classification_head\.module_list": "an SSD or SSDlite",
        r"backbone\.(body\.)?\d+\.(block|conv)\.": "a detector on a MobileNet backbone",
    },
    read=read,
    read_as_zoo_model=read_as_zoo_model,
    keys=keys_of,
    numbering=_numbering,
)
