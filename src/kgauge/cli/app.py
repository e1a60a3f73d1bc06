"""The command table, and the one place where errors become exit statuses."""

import importlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from kgauge import __version__
from kgauge.cli import BAD_INPUT
from kgauge.errors import KgaugeError

# The module cli/commands/NAME.py defines `command`: a function, or a Typer for a group.
_COMMANDS = sorted(path.stem for path in Path(__file__).with_name("commands").glob("[a-z]*.py"))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kgauge {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Time, explain, tune and fuse GPU kernels. Exit status: 0 fine, 1 a check failed, 2 bad input or set-up."""


def build_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, callback=_options)
    for name in [name for name in _COMMANDS if [name] == arguments[:1]] or _COMMANDS:
        command = importlib.import_module(f"kgauge.cli.commands.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, context_settings=getattr(command, "context_settings", None))(command)
    return app


def main() -> None:
    try:
        build_app(sys.argv[1:])(prog_name="kgauge")
    except KgaugeError as error:
        print(f"kgauge: error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
