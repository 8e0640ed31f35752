"""Regressions as the workflow commands that GitHub shows beside the code."""

from pathlib import Path

from torchweld.report import wording
from torchweld.report.baseline import Regression


def github_annotation(regression: Regression, workspace: Path) -> str:
    found = regression.finding
    properties = {"title": f"torchweld: {found.cause}" if found else "torchweld"}
    if found and found.file:
        file, root = Path(found.file).resolve(), workspace.resolve()
        # GitHub can place a mark only in the repository's own files.
        if file.is_relative_to(root):
            properties["file"] = file.relative_to(root).as_posix()
            if found.line:
                properties["line"] = str(found.line)
    listed = ",".join(f"{key}={_escaped(value, '%:,')}" for key, value in properties.items())
    return f"::error {listed}::{_escaped(str(regression), '%')}"


def _escaped(text: str, reserved: str) -> str:
    return "".join(f"%{ord(char):02X}" if char in reserved else char for char in wording.one_line(text))
