"""YOLACT, whose files hold no settings, but are named after their config."""

from objdet.checkpoints.origin import Numbering, Origin
from objdet.checkpoints.origins.yolact.keys import keys_of
from objdet.checkpoints.origins.yolact.reader import read, read_as_zoo_model

ORIGIN = Origin(
    name="YOLACT",
    signature=r"prediction_layers\.0\.|proto_net\.",
    refusals={
        r"backbone\.layers\.0\.0\.weight": "a YOLACT on a VGG backbone",
        r"prediction_layers\.1\.": "a YOLACT with a head per level (share_prediction_module)",
    },
    read=read,
    read_as_zoo_model=read_as_zoo_model,
    keys=keys_of,
    numbering=lambda _: Numbering(leading_background=True),
)
