"""Eager, torch.compile and torchweld on one workload, measured from the outside."""

import logging
import os
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch._inductor.utils import fresh_cache
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

import torchweld
from benchmarks.workloads import Workload
from torchweld.engine.progress import progress

EAGER, STOCK, WELDED = "eager", "torch.compile", "torchweld"
WARM_UP_CALLS = 8
ROUND_SECONDS = 0.01


@dataclass
class Result:
    model: Callable[..., Any]
    error: str | None = None
    cold_seconds: float = 0.0
    graphs: int = 0
    difference: float = 0.0
    samples: list[float] = field(default_factory=list)
    """Seconds a call, one for each round."""


def contest(workload: Workload, rounds: int, order: random.Random) -> dict[str, Result]:
    """Each round times every contender briefly, in a new order, so that a busy machine slows them alike."""
    # torch.compile logs a page for some breaks, and the table has their number.
    torch._logging.set_logs(dynamo=logging.ERROR)
    compilers: dict[str, Callable[..., Any]] = {EAGER: lambda f: f, STOCK: torch.compile, WELDED: torchweld.compile}
    results = {}
    for name, compiler in compilers.items():
        torch.manual_seed(0)
        results[name] = Result(compiler(workload.build()))

    def call(name: str) -> Any:
        return results[name].model(*workload.args, **workload.kwargs)

    with torch.no_grad(), progress(workload.title) as say:
        say("starting the compiler")
        _start_compiler()
        for name in order.sample(list(results), len(results)):
            say(f"first calls of {name}")
            try:
                # Otherwise the second to compile would find the first one's kernels.
                with fresh_cache():
                    results[name].cold_seconds = _until_steady(lambda name=name: call(name))
            except Exception as error:
                if name != STOCK:
                    raise
                results[name].error = type(error).__name__
        running = [name for name, result in results.items() if result.error is None]
        for name in running:
            results[name].graphs = _graphs_run(lambda name=name: call(name))
            results[name].difference = _largest_difference(call(name), call(EAGER))

    with torch.no_grad():
        repeats = max(3, round(ROUND_SECONDS / _seconds(lambda: call(EAGER), 10)))
        for _ in range(rounds):
            for name in order.sample(running, len(running)):
                results[name].samples.append(_seconds(lambda name=name: call(name), repeats))
    return results


@cache
def _start_compiler() -> None:
    """Imports and the probe of the C++ compiler happen once a process, and belong to neither contender."""
    with fresh_cache():
        torch.compile(lambda x: x.sin() * 2)(torch.ones(64))


def _seconds(call: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _until_steady(call: Callable[[], Any]) -> float:
    """The time of all calls up to the last one that took over three times as long as the final ones."""
    durations = [_seconds(call, 1) for _ in range(WARM_UP_CALLS)]
    steady = statistics.median(durations[-3:])
    slow = [index for index, duration in enumerate(durations) if duration > 3 * steady]
    return sum(durations[: max(slow, default=0) + 1])


def _graphs_run(call: Callable[[], Any]) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each start and stop.
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        call()
    return sum(event.name.startswith("## Call CompiledFxGraph") for event in recording.events())


def _largest_difference(output: Any, expected: Any) -> float:
    pairs = zip(tree_leaves(output), tree_leaves(expected), strict=True)
    return torch.stack([(a - b).abs().max() for a, b in pairs if isinstance(b, torch.Tensor)]).max().item()
