"""The `objdet` command. Heavy modules are imported by the command that needs them."""

import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from objdet.cli.commands import app
from objdet.cli.report import say
from objdet.errors import ObjdetError

_REFUSED = 2


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:] if arguments is None else arguments))


def run(arguments: Sequence[str]) -> int:
    """The exit status of one command line. Bad input gets one line on standard error."""
    command = typer.main.get_command(app)
    try:
        status = command.main(list(arguments) or ["--help"], "objdet", standalone_mode=False)
    except typer.TyperException as error:
        message = error.format_message()
    except (ObjdetError, OSError) as error:
        message = str(error)
    else:
        return int(status or 0)
    say(f"objdet: {message}")
    return _REFUSED
