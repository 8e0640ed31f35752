"""torchweld reduce."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torchweld.cli import options
from torchweld.cli.adoption import Adoption

if TYPE_CHECKING:
    from torchweld.contain import Fault

NOT_SHOWN, PROGRAM_FAILED, NO_FAULT = 1, 3, 4


def command(
    program: options.Program,
    as_module: options.AsModule = False,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the scripts go.")] = Path(),
    with_data: Annotated[
        bool,
        typer.Option("--with-data", help="Save the real inputs and weights of the faulty nodes beside the script."),
    ] = False,
) -> None:
    """Write a short script in plain torch for each compiler fault that a program meets.

    Runs the program as `torchweld run` does, then runs each script to see that it shows the fault. Exit codes:
    0 every script does, 1 one does not, 2 bad arguments, 3 the program failed before any fault, 4 it met none.

    \b
    Example:
      torchweld reduce --output faults train.py --steps 3
    """
    folder = output.absolute()
    if folder.exists() and not folder.is_dir():
        options.refuse(f"{output} is not a folder")
    from torchweld.contain import listening

    faults: dict[object, Fault] = {}

    def note(fault: "Fault") -> None:
        # A fault is met again at each new shape.
        faults.setdefault((fault.finding.file, fault.finding.line, fault.error), fault)

    adoption, process = Adoption(), os.getpid()
    with listening(note):
        exit_code = options.run_program(program, as_module)
    if os.getpid() != process:
        raise typer.Exit(exit_code)
    if not faults:
        outcome = "met no fault in a backend" if adoption.summaries() else "called nothing that was compiled"
        _say(f"the program failed with exit code {exit_code}" if exit_code else f"the program {outcome}")
        raise typer.Exit(PROGRAM_FAILED if exit_code else NO_FAULT)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        shown = [_write(fault, _unused_path(folder), with_data) for fault in faults.values()]
    except OSError as error:
        options.refuse(f"cannot write to {folder}: {error.strerror or error}")
    raise typer.Exit(0 if all(shown) else NOT_SHOWN)


def _write(fault: "Fault", path: Path, with_data: bool) -> bool:
    from torchweld.contain.graph_source import NotStandalone
    from torchweld.contain.reproducer import write_reproducer

    finding = fault.finding
    _say(f"{finding.file}:{finding.line}: {finding.message}" if finding.file else finding.message)
    try:
        reproducer = write_reproducer(fault, path, with_data=with_data)
    except NotStandalone as error:
        _say(f"wrote no script, because {error}")
        return False
    size = f"{fault.operators} operator{'s' * (fault.operators != 1)}"
    if reproducer.shows_fault:
        typer.echo(f"{path} shows the fault with {size}")
    else:
        advice = "" if with_data else "; the fault may depend on values, which --with-data keeps"
        typer.echo(f"{path} holds the {size} at fault, but did not show the fault when it ran{advice}")
    if reproducer.data:
        typer.echo(f"{reproducer.data} holds your own tensors")
    return reproducer.shows_fault


def _unused_path(folder: Path) -> Path:
    number = 1
    while any((folder / f"fault_{number}{suffix}").exists() for suffix in (".py", ".pt")):
        number += 1
    return folder / f"fault_{number}.py"


def _say(message: str) -> None:
    typer.echo(f"torchweld reduce: {message}", err=True)
