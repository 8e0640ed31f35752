"""A real library's model in eager, under torch.compile and under torchweld: python -m benchmarks.demo"""

import random

import torch
from rich.console import Console

import torchweld
from benchmarks.contest import WELDED, contest
from benchmarks.table import machine, table
from benchmarks.workloads import longformer


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    console, workload = Console(highlight=False, markup=False), longformer()
    console.print(f"{workload.title}\n{machine()}\nCompiling it twice from a cold cache takes a few minutes.\n")
    results = contest(workload, rounds=100, order=random.Random(0))
    console.print(torchweld.report(results[WELDED].model), soft_wrap=True)
    console.print("", table(results), "")
    console.print("Times are medians of 100 shuffled rounds, with quartiles in brackets.")


if __name__ == "__main__":
    main()
