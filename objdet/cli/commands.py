"""The list of commands. Each one names its options, and hands them to the library."""

from collections.abc import Callable
from typing import Annotated

from typer import Exit, Option, Typer

import objdet
from objdet.cli.evaluate import evaluate
from objdet.cli.export import export
from objdet.cli.models import download, inspect, models
from objdet.cli.options import OnceOnlyCommand
from objdet.cli.predict import predict
from objdet.cli.train import train

_COMMANDS: dict[str, Callable[..., None]] = {
    "predict": predict,
    "eval": evaluate,
    "train": train,
    "models": models,
    "download": download,
    "inspect": inspect,
    "export": export,
}

app = Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"objdet {objdet.__version__}")
        raise Exit


@app.callback()
def _objdet(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Object detection and instance segmentation."""


for name, command in _COMMANDS.items():
    app.command(name, cls=OnceOnlyCommand)(command)
