"""A real library's model in eager, under torch.compile and under torchweld: python -m benchmarks.demo"""

import sys

import torch
from rich.console import Console

from benchmarks.contenders import EAGER, STOCK, WELDED
from benchmarks.contest import contest, start_compiler
from benchmarks.table import machine, table
from benchmarks.workloads import WORKLOADS


def main() -> int:
    torch.set_num_threads(1)
    console, workload = Console(highlight=False, markup=False), WORKLOADS["mixtral"]
    console.print(f"{workload.title}\n{machine()}\nCompiling it twice from a cold cache takes a minute or two.\n")
    start_compiler()
    results = contest(workload, 1, [EAGER, STOCK, WELDED], rounds=100, warm=False)
    console.print(results[WELDED].report, soft_wrap=True)
    console.print("", table(results), "")
    console.print("Times are medians of 100 shuffled rounds, with quartiles in brackets.")
    return int(results[WELDED].error is not None)


if __name__ == "__main__":
    sys.exit(main())
