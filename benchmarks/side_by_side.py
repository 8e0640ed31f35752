"""Time eager, torch.compile and torchweld in one run: python -m benchmarks.side_by_side [WORKLOAD]..."""

import argparse
import random
import statistics
import sys

import torch
from rich.console import Console

from benchmarks.contest import STOCK, WELDED, contest
from benchmarks.table import machine, speedups, table
from benchmarks.workloads import WORKLOADS

TARGETS = {"foreign": 1.8}
"""The least speed over torch.compile."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the inputs and of the order")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload named {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    if options.rounds < 2 or options.threads < 1:
        parser.error("it takes at least 2 rounds and 1 thread")

    torch.set_num_threads(options.threads)
    console, order, missed = Console(highlight=False, markup=False), random.Random(options.seed), False
    console.print(f"{machine()}\nMedians of {options.rounds} rounds, with quartiles in brackets.\n")
    for name in options.workloads or WORKLOADS:
        torch.manual_seed(options.seed)
        workload = WORKLOADS[name]()
        results = contest(workload, options.rounds, order)
        console.print(f"{name}: {workload.title}", style="bold")
        console.print(table(results), "")
        if name in TARGETS and not results[STOCK].error:
            met = statistics.median(speedups(results[WELDED], results[STOCK])) >= TARGETS[name]
            console.print(f"Target of {TARGETS[name]} times torch.compile: {'met' if met else 'MISSED'}\n")
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
