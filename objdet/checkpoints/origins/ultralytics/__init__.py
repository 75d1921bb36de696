"""Ultralytics' YOLOs, whose files pickle the whole model. Its tree of modules says everything."""

from objdet.checkpoints.origin import Origin
from objdet.checkpoints.origins.ultralytics.reader import keys_of, read

ORIGIN = Origin(
    name="Ultralytics",
    # The second is the old repositories', whose files are refused by name.
    module_signature=r"ultralytics\.|models\.yolo\.",
    data_calls=[f"ultralytics{path}.utils.IterableSimpleNamespace" for path in ("", ".yolo")],
    read=read,
    keys=keys_of,
)
