"""`objdet models`, `download` and `inspect`."""

import shutil
import sys
import textwrap
from itertools import product
from typing import Annotated

from typer import Argument

import objdet
from objdet.cli import options as shared
from objdet.cli import report

# From the widest to the narrowest. A terminal gets the first that fits, as wrapped rows are a mess.
_HEADERS = (
    ("name", "box AP", "mask AP", "ms", "extra needed", "licence"),
    ("name", "box", "mask", "ms", "extra needed", "licence"),
    ("name", "box", "mask", "ms", "extra needed"),
    ("name", "box", "mask", "ms"),
    ("name",),
)


def models() -> None:
    """List the zoo, with each model's accuracy, speed and licence."""
    from objdet.zoo.manifest import DEFAULT_MODEL
    from objdet.zoo.times import measured_times

    entries, times = objdet.list_models(), measured_times()
    rows = [
        (
            entry.name + (" (default)" if entry.name == DEFAULT_MODEL else ""),
            *(None if ap is None else f"{ap:.1f}" for ap in (entry.box_ap, entry.mask_ap)),
            times.get(entry.name, {}).get("core"),
            None if entry.spec else "transformers",
            entry.licence,
        )
        for entry in entries
    ]
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for header, gap in product(_HEADERS, ("  ", " ")):
        lines = report.table_lines([header, *(row[: len(header)] for row in rows)], (1, 2, 3), gap)
        if max(map(len, lines)) <= width:
            break
    print(*lines, sep="\n", flush=True)

    checked = ", ".join(entry.name for entry in entries if entry.checked == "published weights")
    notes = [
        "Each name downloads its publisher's trained weights. Box and mask AP are the publisher's, "
        "on COCO; ms is the time for an image on two CPU cores.",
        f"objdet is tested with the published file of {checked}. For the others, it is tested "
        "against the original code with stand-in weights.",
    ]
    if header[-1] != "licence":
        notes.append("A wider terminal, or a pipe, shows more columns.")
    for line in ["", *(line for note in notes for line in textwrap.wrap(note, min(width, 100)))]:
        report.say(line)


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
