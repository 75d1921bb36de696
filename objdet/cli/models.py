"""`objdet models`, `download` and `inspect`."""

from typing import Annotated

from typer import Argument

import objdet
from objdet.cli import options as shared
from objdet.cli import report


def models() -> None:
    """List the zoo, with published AP on COCO."""
    rows = [
        (
            entry.name,
            *(ap and str(ap) for ap in (entry.box_ap, entry.mask_ap)),
            entry.licence,
            entry.checked,
        )
        for entry in objdet.list_models()
    ]
    report.print_table([("name", "box AP", "mask AP", "licence", "checked on"), *rows])


def download(
    names: Annotated[
        list[str] | None,
        Argument(help="Zoo names; by default the default model.", metavar="MODEL"),
    ] = None,
) -> None:
    """Fetch weights for use offline, and print where they are."""
    from objdet.zoo.download import fetch
    from objdet.zoo.manifest import DEFAULT_MODEL, find_model

    for entry in [find_model(name) for name in names or [DEFAULT_MODEL]]:
        print(fetch(entry))


def inspect(
    file: Annotated[str, Argument(help="A checkpoint, or a zoo name.", metavar="FILE")],
    weights: shared.Weights = None,
    config: shared.Config = None,
    labels: shared.Labels = None,
    image_size: shared.ImageSize = None,
) -> None:
    """Say what a checkpoint is, and where each fact came from."""
    from objdet.checkpoints.resolve import describe

    facts = describe(file, weights=weights, config=config, labels=labels, image_size=image_size)
    report.print_table([(what, f"{value}  [{source}]") for what, value, source in facts])
