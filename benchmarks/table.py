"""A contest's results, and the machine that they come from, as text."""

import os
import platform
import re
import statistics
from pathlib import Path

import torch
from rich import box
from rich.table import Table

from benchmarks.contest import EAGER, STOCK, Result


def machine() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    processor = named[1] if named else platform.processor() or platform.machine()
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    return f"{processor}, {torch.get_num_threads()} of {os.cpu_count()} cores, {versions}, Inductor"


def quartiles(values: list[float]) -> tuple[float, float, float]:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return low, median, high


def speedups(result: Result, reference: Result) -> list[float]:
    """Round by round: neighbours in time share the machine's load."""
    return [theirs / ours for ours, theirs in zip(result.samples, reference.samples, strict=True)]


def table(results: dict[str, Result]) -> Table:
    columns = {name: _column(name, results) for name in results}
    drawn = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in columns:
        drawn.add_column(name, justify="right")
    for label in columns[EAGER]:
        drawn.add_row(label, *(column.get(label, "") for column in columns.values()))
    return drawn


def _column(name: str, results: dict[str, Result]) -> dict[str, str]:
    result = results[name]
    if result.error:
        return {"graphs a call": f"raises {result.error}"}
    scale, unit = (1e3, "ms") if statistics.median(results[EAGER].samples) > 1e-4 else (1e6, "us")
    column = {
        "graphs a call": "" if name == EAGER else str(result.graphs),
        "max difference": "" if name == EAGER else f"{result.difference:.1e}",
        "s until steady": "" if name == EAGER else f"{result.cold_seconds:.1f}",
        f"{unit} a call": _spread([sample * scale for sample in result.samples]),
    }
    for other in (EAGER, STOCK):
        if not results[other].error:
            column[f"speed / {other}"] = "" if other == name else _spread(speedups(result, results[other]))
    return column


def _spread(values: list[float]) -> str:
    low, median, high = quartiles(values)
    digits = 2 if median < 10 else 1
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"
