"""A contest's results, and the machine that they come from, as text."""

import os
import platform
import re
import statistics
from pathlib import Path

import torch
from rich import box
from rich.table import Table

from benchmarks.contenders import BY_HAND, EAGER, FLAGS, STOCK, TUNED, WELDED
from benchmarks.contest import Result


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


def speed(result: Result, reference: Result) -> float:
    return statistics.median(speedups(result, reference))


def over_the_better(results: dict[str, Result]) -> float:
    """torchweld's speed over the faster of eager and torch.compile."""
    return min(speed(results[WELDED], results[other]) for other in (EAGER, STOCK) if not results[other].error)


def table(results: dict[str, Result]) -> Table:
    columns = {name: _column(name, results) for name in results}
    drawn = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in columns:
        drawn.add_column(name, justify="right")
    for label in columns[EAGER]:
        if any(cells := [column.get(label, "") for column in columns.values()]):
            drawn.add_row(label, *cells)
    return drawn


def overview(measured: dict[str, dict[str, Result]]) -> Table:
    """A row for each workload, in Markdown: torchweld over each of the others."""
    rows = {name: _row(results) for name, results in measured.items()}
    labels = [label for label in next(iter(rows.values())) if any(row[label] for row in rows.values())]
    drawn = Table("Workload", *labels, box=box.MARKDOWN)
    for name, row in rows.items():
        drawn.add_row(f"`{name}`", *(row[label] for label in labels))
    return drawn


def _row(results: dict[str, Result]) -> dict[str, str]:
    ours, stock = results[WELDED], results[STOCK]

    def over(other: str, own: str = WELDED) -> str:
        if other not in results or own not in results:
            return ""
        error = results[own].error or results[other].error
        return f"raises {error}" if error else _spread(speedups(results[own], results[other]))

    def seconds(theirs: float | None, own: float | None) -> str:
        return f"{own / theirs:.2f} ({own:.1f} s)" if own and theirs else ""

    return {
        "Graphs": f"{stock.graphs}, {ours.graphs}",
        "Over eager": over(EAGER),
        "Over torch.compile": over(STOCK),
        "Over best flags": over(FLAGS),
        "Over by hand": over(BY_HAND),
        "Tuned": over(STOCK, TUNED),
        "Cold": seconds(stock.cold_seconds, ours.cold_seconds),
        "Warm": seconds(stock.warm_seconds, ours.warm_seconds),
    }


def _column(name: str, results: dict[str, Result]) -> dict[str, str]:
    result = results[name]
    if result.error:
        return {"graphs a call": f"raises {result.error}"}
    scale, unit = (1e3, "ms") if statistics.median(results[EAGER].samples) > 1e-4 else (1e6, "us")
    column = {
        "graphs a call": "" if name == EAGER else str(result.graphs),
        "max difference": "" if name == EAGER else f"{_difference(result, results[EAGER]):.1e}",
        "s until steady": "" if name == EAGER else f"{result.cold_seconds:.1f}",
        "s from warm caches": "" if result.warm_seconds is None else f"{result.warm_seconds:.1f}",
        "peak MB": f"{result.peak_megabytes:.0f}",
        "MB held in tensors": f"{result.held_megabytes:.1f}",
        f"{unit} a call": _spread([sample * scale for sample in result.samples]),
    }
    for other in (EAGER, STOCK):
        if not results[other].error:
            column[f"speed / {other}"] = "" if other == name else _spread(speedups(result, results[other]))
    return column


def _difference(result: Result, reference: Result) -> float:
    pairs = zip(result.outputs, reference.outputs, strict=True)
    return max(float(abs(ours.astype(float) - theirs).max()) for ours, theirs in pairs)


def _spread(values: list[float]) -> str:
    low, median, high = quartiles(values)
    digits = 2 if median < 10 else 1
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"
