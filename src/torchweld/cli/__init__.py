"""The torchweld command, one file for each subcommand."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

COMMANDS = ("run", "check", "explain", "doctor", "tune", "patch", "reduce")

# Whatever follows the script or module belongs to it, even where it looks like one of our options.
_LAUNCHERS = ("run", "check", "tune", "patch", "reduce")


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_torchweld)
    # Loading only the command that was asked for keeps `explain` quick and free of torch.
    for name in [name for name in COMMANDS if [name] == arguments[:1]] or COMMANDS:
        settings = {"allow_interspersed_args": name not in _LAUNCHERS}
        app.command(name, context_settings=settings)(import_module(f"{__name__}.{name}").command)
    # Not app(): that replaces sys.excepthook, which belongs to the user's script.
    typer.main.get_command(app).main(arguments, prog_name="torchweld")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"torchweld {version('torchweld')}")
        raise typer.Exit


def _torchweld(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find what breaks torch.compile, repair it, and check the result against eager.

    \b
    Example:
      torchweld run train.py --epochs 3
    """
