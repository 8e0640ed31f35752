"""Time eager, torch.compile and torchweld in one run: python -m benchmarks.side_by_side [WORKLOAD]...

It keeps to the CPU, since it forks and hands pointers to C. benchmarks.on_device is the one for a GPU.
"""

import argparse
import math
import statistics
import sys
from pathlib import Path

import torch
from rich.console import Console

from benchmarks.chart import chart
from benchmarks.contenders import BACKGROUND, BY_HAND, CACHED, EAGER, FLAGS, REGIONAL, STOCK, TUNED, WELDED
from benchmarks.contest import contest, start_compiler
from benchmarks.table import machine, over_the_better, overview, speed, table
from benchmarks.workloads import LARGE, WORKLOADS

SIZES = {"latency": 1, "arithmetic": LARGE}
FOREIGN_TARGET = 1.8
"""The least speed over torch.compile of the workload "foreign", where latency rules."""


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--size", action="append", choices=SIZES, help="default both")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--quick", action="store_true", help="leave out the best flags and the warm starts")
    parser.add_argument("--regional", action="store_true", help="add torchweld with regional=True")
    parser.add_argument("--cached", action="store_true", help="add torchweld restarted from its cache, and warm starts")
    parser.add_argument("--background", action="store_true", help="add torchweld compiled by its worker")
    parser.add_argument("--tuned", action="store_true", help="add torchweld after tuning, on the clean workloads")
    parser.add_argument("--chart", type=Path, help="draw the first size's results into this SVG file")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload named {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    if options.rounds < 2 or options.threads < 1:
        parser.error("it takes at least 2 rounds and 1 thread")
    return options


def main() -> int:
    options, console, missed = _options(), Console(highlight=False, markup=False, width=170), False
    torch.set_num_threads(options.threads)
    console.print(f"{machine()}\nMedians of {options.rounds} rounds, with quartiles in brackets.\n")
    start_compiler()
    for size in options.size or SIZES:
        measured = {}
        for name in options.workloads or WORKLOADS:
            workload = WORKLOADS[name]
            names = [EAGER, STOCK, *[FLAGS] * (workload.is_broken and not options.quick), WELDED]
            names += [REGIONAL] * options.regional + [BY_HAND] * bool(workload.by_hand)
            names += [TUNED] * (options.tuned and not workload.is_broken)
            names += [CACHED] * options.cached + [BACKGROUND] * options.background
            warm = options.cached or not options.quick
            results = measured[name] = contest(workload, SIZES[size], names, options.rounds, warm)
            console.print(f"{name}, where {size} rules: {workload.title}", table(results), "", sep="\n")
            if options.cached:
                start = (results[CACHED].warm_seconds or 0) / (results[STOCK].warm_seconds or math.nan)
                steady = speed(results[CACHED], results[WELDED])
                console.print(
                    f"{name} from its cache: warm start over torch.compile's {start:.2f}, speed {steady:.2f}\n"
                )
            if options.background:
                console.print(f"{name} by its worker: speed {speed(results[BACKGROUND], results[WELDED]):.2f}\n")
            missed |= results[WELDED].error is not None
            if (name, size) == ("foreign", "latency") and speed(results[WELDED], results[STOCK]) < FOREIGN_TARGET:
                console.print(f"MISSED the target of {FOREIGN_TARGET} times torch.compile\n")
                missed = True
        console.print(overview(measured))
        for kind, is_broken in (("broken", True), ("clean", False)):
            if speeds := [over_the_better(r) for name, r in measured.items() if WORKLOADS[name].is_broken == is_broken]:
                mean = statistics.geometric_mean(speeds)
                summary = f"geometric mean {mean:.2f}, least {min(speeds):.2f}"
                console.print(f"{size}, {len(speeds)} {kind}, over the better of eager and torch.compile: {summary}")
        if tuned := [speed(r[TUNED], r[STOCK]) for r in measured.values() if TUNED in r]:
            console.print(f"{size}, tuned, over torch.compile: geometric mean {statistics.geometric_mean(tuned):.2f}")
        if options.chart:
            options.chart.write_text(chart(measured))
            options.chart = None
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
