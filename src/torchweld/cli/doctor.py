"""torchweld doctor."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from torchweld.doctor import Check, Status, examine
from torchweld.logs.summary import printable

_COLOURS = {Status.OK: "green", Status.WARNING: "yellow", Status.FAILED: "red", Status.SKIPPED: None}


def command(
    compile: Annotated[bool, typer.Option(help="End with one tiny real compile on each kind of device.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON for programs.")] = False,
) -> None:
    """Check that this machine can run torch.compile. Exits with 1 if a check fails.

    Example: torchweld doctor --no-compile
    """
    checks = []
    for check in examine(compile):
        checks.append(check)
        if not as_json:
            typer.echo(_text(check))
    if as_json:
        typer.echo(json.dumps({"checks": [asdict(check) for check in checks]}, indent=2))
    raise typer.Exit(int(any(check.status is Status.FAILED for check in checks)))


def _text(check: Check) -> str:
    status = typer.style(f"{check.status.value:<8}", fg=_COLOURS[check.status])
    line = f"{status} {check.name:<16} {printable(check.detail)}"
    return f"{line}\n{'':<26}{check.remedy}" if check.remedy else line
