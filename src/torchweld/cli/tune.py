"""torchweld tune."""

import contextlib
import io
from pathlib import Path
from typing import Annotated, Any

import typer

from torchweld.cli import exits, options
from torchweld.cli.adoption import Adoption
from torchweld.plan.choices import CHOICES

DEFAULT_PLAN = Path("torchweld.toml")


def command(
    program: options.Program,
    as_module: options.AsModule = False,
    plan: Annotated[Path, typer.Option(metavar="FILE", help="Where the fastest choices are kept.")] = DEFAULT_PLAN,
    fixed_weights: Annotated[
        bool, typer.Option("--fixed-weights", help="The weights never change, so freezing may be tried.")
    ] = False,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="CHOICE", help="Leave out a choice. May be repeated.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=3, help="Timed rounds for each choice.")] = 40,
) -> None:
    """Find the fastest way to compile a program, and keep it in a plan.

    The program runs once, in eager. Its calls are then repeated many times, with their effects, under each choice:
    static-sizes, onednn, cpp-wrapper, freezing, autotuning, cuda-graphs and regional.

    \b
    Examples:
      torchweld tune --fixed-weights serve.py --requests 5
      torchweld run --plan torchweld.toml serve.py
    """
    tuners: list[Any] = []

    def watch(compiled: Any) -> None:
        from torchweld.tune.tuner import Tuner

        tuners.append(Tuner(compiled))

    if unknown := set(skip or ()) - set(CHOICES):
        exits.refuse(f"there is no choice named {min(unknown)!r}; choose from {', '.join(CHOICES)}")
    path = options.checked_plan(plan)
    Adoption(path, watch)
    exit_code = options.run_program(program, as_module)
    called = [tuner for tuner in tuners if tuner.was_called]
    exits.require_success("tune", exit_code, compiled=bool(called))
    for tuner in called:
        typer.echo(f"\n{tuner.program.context.ledger.name}")
        if tuner.problem:
            typer.echo(f"  not tuned: {tuner.problem}")
        else:
            _show(tuner, [choice for choice in tuner.applicable(fixed_weights) if choice not in (skip or ())], rounds)
    typer.echo(f"\nSpeeds are over the last row in use above, with quartiles. The kept choices are in {path}")


def _show(tuner: Any, choices: list[str], rounds: int) -> None:
    rows = tuner.tune(choices, rounds)
    while True:
        # Timing repeats the program's calls, and what they print would break up the table.
        with contextlib.redirect_stdout(io.StringIO()):
            row = next(rows, None)
        if row is None:
            return
        time = "" if row.seconds is None else f"{row.seconds * 1e3:.3f} ms"
        speed = "" if row.speed is None else f"{row.speed:.2f}x"
        spread = "" if row.quartiles is None else "({:.2f}-{:.2f})".format(*row.quartiles)
        name = " + ".join(row.choices) or "untuned"
        typer.echo(f"  {name:48} {time:>12} {speed:>7} {spread:<11}  {row.verdict}".rstrip())
