"""The command line. Commands import what they need, so that --help is instant."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from workbench.base import __version__
from workbench.base.errors import UserError, WorkbenchError
from workbench.base.interrupts import stopping_on_interrupt
from workbench.cli import chat, housekeeping, quality, shipping

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: list[Callable[..., None]] = [quality.compare, quality.parity, quality.diagnose, quality.report, chat.chat]
_COMMANDS += [shipping.export, shipping.profile, shipping.bench, shipping.serve_bench, shipping.logs]
_COMMANDS += [housekeeping.preview, housekeeping.check, housekeeping.prune]
for _command in _COMMANDS:
    app.command()(_command)
app.command("store")(housekeeping.list_store)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"workbench {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Quantize a language model, compare the recipes, and export and check the winner."""


def main() -> None:
    try:
        with stopping_on_interrupt():
            app()
    except (WorkbenchError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
