"""Time eager, torch.compile and torchweld in one run: python -m benchmarks.side_by_side [WORKLOAD]..."""

import argparse
import multiprocessing
import random
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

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
    print(f"{machine()}\nMedians of {options.rounds} rounds, with quartiles in brackets.\n", flush=True)
    met = []
    for name in options.workloads or WORKLOADS:
        # Once torch.compile has given up on a function, it skips it in every later model of that process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            met.append(fresh.submit(_measure, name, options).result())
    return 0 if all(met) else 1


def _measure(name: str, options: argparse.Namespace) -> bool:
    """Print one workload's table, and say whether it met its target."""
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    console, workload = Console(highlight=False, markup=False), WORKLOADS[name]()
    results = contest(workload, options.rounds, random.Random(options.seed))
    console.print(f"{name}: {workload.title}", style="bold")
    console.print(table(results), "")
    if name not in TARGETS or results[STOCK].error:
        return True
    met = statistics.median(speedups(results[WELDED], results[STOCK])) >= TARGETS[name]
    console.print(f"Target of {TARGETS[name]} times torch.compile: {'met' if met else 'MISSED'}\n")
    return met


if __name__ == "__main__":
    sys.exit(main())
