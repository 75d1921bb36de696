"""transformers. DETR's weights can go into objdet's own network; it builds the others itself."""

from objdet.checkpoints.origin import Library, Numbering, Origin
from objdet.checkpoints.origins.transformers import folder, identity
from objdet.checkpoints.origins.transformers.detr import read, read_as_zoo_model
from objdet.checkpoints.origins.transformers.keys import keys_of
from objdet.specs import Transformers

ORIGIN = Origin(
    name="transformers",
    signature=r"class_labels_classifier\.|model\.(encoder|decoder)\.",
    read=read,
    read_as_zoo_model=read_as_zoo_model,
    keys=keys_of,
    numbering=lambda _: Numbering(first_id=0),
    library=Library(
        prefix=folder.PREFIX,
        family=Transformers,
        read=folder.read,
        select=folder.select,
        stable_settings=identity.stable_settings,
        first_release_settings=identity.first_release_settings,
    ),
)
