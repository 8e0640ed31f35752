"""Score torch.compile, torch.compile with its best flags, and torchweld on models from real libraries."""

import argparse
import logging
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

import torchweld
from benchmarks.contenders import FLAGS, STOCK, WELDED, use_best_flags
from benchmarks.coverage.cases import CASES
from benchmarks.coverage.watching import Profiled, WatchedBackend, agrees, outcome

WARM_UP_ROUNDS = 2


@dataclass(frozen=True)
class Score:
    problem: str | None = None
    graphs: int = 0
    share: float = 0.0
    late_compiles: int = 0

    @property
    def is_whole(self) -> bool:
        return self.graphs == 1 and self.share >= 0.9 and not self.late_compiles

    def __str__(self) -> str:
        return self.problem or f"{self.graphs} graphs, {self.share:.0%}" + ", still compiling" * bool(
            self.late_compiles
        )


def score(name: str, tool: str, backend_name: str) -> Score:
    def build(seed: int) -> tuple[torch.nn.Module, list[dict]]:
        torch.manual_seed(seed)
        return CASES[name]()

    reference, backend = build(0)[0], WatchedBackend(backend_name)
    if tool == FLAGS:
        use_best_flags()
    compiled = (torchweld.compile if tool == WELDED else torch.compile)(build(0)[0], backend=backend)
    ours, eagers = Profiled(), Profiled()
    for turn in range(WARM_UP_ROUNDS + 1):
        compiled_before, watchers = backend.compiled, (ours, eagers) if turn == WARM_UP_ROUNDS else (None, None)
        for number, inputs in enumerate(build(turn)[1], 100 * turn):
            want = outcome(reference, inputs, number, watchers[1])
            try:
                if not agrees(outcome(compiled, inputs, number, watchers[0]), want):
                    return Score("differs from eager")
            except Exception as error:
                return Score(f"raises {type(error).__name__}"[:25])
    share = max(1 - ours.operators / eagers.operators, 0)
    return Score(None, ours.most_graphs, share, backend.compiled - compiled_before)


def _silence() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default all")
    parser.add_argument("--backend", default="aot_eager", choices=["aot_eager", "inductor"])
    parser.add_argument("--tool", action="append", choices=[STOCK, FLAGS, WELDED], help="default all")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case named {', '.join(sorted(unknown))}")
    scores: dict[str, list[Score]] = {tool: [] for tool in options.tool or (STOCK, FLAGS, WELDED)}
    torch.set_num_threads(1)
    torch.compile(torch.sin, backend="aot_eager")(torch.ones(1))
    print(f"{'':30}", *(f"{tool:32}" for tool in scores))
    for name in options.cases or CASES:
        # Building it here pays for its library's import once, before the forks.
        CASES[name]()
        for tool, column in scores.items():
            # What torch.compile gives up on stays skipped for the rest of a process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _silence) as fresh:
                column.append(fresh.submit(score, name, tool, options.backend).result())
        print(f"{name:30}", *(f"{column[-1]!s:32}" for column in scores.values()), flush=True)
    for tool, column in scores.items():
        right, whole = sum(not s.problem for s in column), sum(s.is_whole for s in column)
        print(f"{tool}: {right} right, {whole} whole, mean share {sum(s.share for s in column) / len(column):.2f}")
    return int(any(s.problem for s in scores.get(WELDED, ())))


if __name__ == "__main__":
    sys.exit(main())
