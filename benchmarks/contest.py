"""Several contenders on one workload, each in a process of its own, timed in turns. On the CPU alone."""

import gc
import logging
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# A compile starts CUDA wherever it finds a GPU, and a process that has started CUDA cannot fork. This comes before the
# imports, any of which may ask for the devices.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

import torchweld
from benchmarks.contenders import (
    BACKGROUND,
    BY_HAND,
    CACHED,
    EAGER,
    FLAGS,
    REGIONAL,
    STOCK,
    TUNED,
    WELDED,
    use_best_flags,
)
from benchmarks.workloads import Workload
from torchweld.lifecycle.race import now
from torchweld.tune.tuner import Tuner
from torchweld.wrappers import program_of

# Enough to include torchweld's race against eager, which starts after 64 steady calls.
WARM_UP_CALLS = 90
WARM_START_CALLS, WARM_STARTS = 12, 3
ROUND_SECONDS = 0.01


@dataclass
class Result:
    error: str | None = None
    cold_seconds: float = 0.0
    warm_seconds: float | None = None
    peak_megabytes: float = 0.0
    held_megabytes: float = 0.0
    """In the tensors that are alive between steady calls."""
    graphs: int = 0
    outputs: list[Any] = field(default_factory=list)
    report: str = ""
    samples: list[float] = field(default_factory=list)
    """Seconds a call, one for each round."""


def contest(
    workload: Workload, scale: int, names: Iterable[str], rounds: int, warm: bool, calls: int = WARM_UP_CALLS
) -> dict[str, Result]:
    """Each round times every contender briefly, in a new order, so that a busy machine slows them alike."""
    order, results, running = random.Random(0), dict[str, Result](), dict[str, Connection]()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(name: str, calls: int) -> tuple[Connection, Result]:
            ours, theirs = multiprocessing.Pipe()
            own = folder / (WELDED if name in (CACHED, BACKGROUND) else name).replace(" ", "-")
            process = multiprocessing.get_context("fork").Process(
                target=_serve, args=(theirs, workload, scale, name, own, calls)
            )
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            return ours, ours.recv()

        for name in names:
            if name == CACHED:
                # The process that is timed is the restart.
                start(name, calls)
            pipe, results[name] = start(name, calls)
            if results[name].error is None:
                running[name] = pipe
        # In turns, and the median of several, since a start is short and the machine's speed drifts.
        restarted = [name for name in (STOCK, WELDED, CACHED) if warm and name in running]
        starts = [[start(name, WARM_START_CALLS)[1].cold_seconds for name in restarted] for _ in range(WARM_STARTS)]
        for name, seconds in zip(restarted, zip(*starts, strict=True), strict=True):
            results[name].warm_seconds = statistics.median(seconds)
        repeats = max(1, round(ROUND_SECONDS / _ask(running[EAGER], 5)))
        for _ in range(rounds):
            for name in order.sample(list(running), len(running)):
                results[name].samples.append(_ask(running[name], repeats))
    return results


def start_compiler() -> None:
    """Imports and the probe of the C++ compiler happen once, before any fork, and belong to no contender."""
    torch._inductor.config.compile_threads = 1
    torchweld.compile(lambda x: x.sin() * 2)(torch.ones(64))
    torch._dynamo.reset()


def _ask(pipe: Connection, repeats: int) -> float:
    pipe.send(repeats)
    return pipe.recv()


def _serve(pipe: Connection, workload: Workload, scale: int, name: str, cache: Path, calls: int) -> None:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "KINETO_LOG_LEVEL": "6"}
    warnings.simplefilter("ignore")
    torch._logging.set_logs(dynamo=logging.ERROR)
    torch.manual_seed(0)
    model, inputs = (workload.by_hand if name == BY_HAND and workload.by_hand else workload.build)(scale)
    cache.mkdir(exist_ok=True)
    if name == TUNED:
        _tune(model, inputs, cache / "plan.toml")
    compiled = _compiled(name, model, cache / "plan.toml")

    def call() -> Any:
        with torch.set_grad_enabled(model.training):
            result = compiled(**inputs)
        if model.training:
            model.zero_grad()
            result.loss.backward()
        return result

    try:
        for _ in range(WARM_START_CALLS if name == BACKGROUND else 0):
            call()
            torchweld.wait(compiled)
        result = Result(cold_seconds=_until_steady(call, calls), graphs=_graphs_run(call))
    except Exception as error:
        return pipe.send(Result(error=type(error).__name__))
    result.outputs = [leaf.detach().numpy() for leaf in tree_leaves(call()) if isinstance(leaf, torch.Tensor)]
    result.peak_megabytes, result.held_megabytes = _peak_bytes() / 2**20, _held_bytes() / 2**20
    result.report = str(torchweld.report(compiled)) if name in (WELDED, CACHED) else ""
    pipe.send(result)
    while True:
        repeats = pipe.recv()
        # The first call after another process's turn finds the processor's caches cold.
        call()
        pipe.send(_seconds(call, repeats))


def _tune(model: torch.nn.Module, inputs: dict[str, Any], plan: Path) -> None:
    """What ``torchweld tune --fixed-weights`` does."""
    compiled = torchweld.compile(model, plan=plan)
    tuner = Tuner(program_of(compiled))
    with torch.set_grad_enabled(model.training):
        compiled(**inputs)
    list(tuner.tune(tuner.applicable(fixed_weights=not model.training), rounds=40))
    # Or the next compile would go on with this program, whose calls the tuner records in eager.
    torchweld.freeze(compiled)


def _compiled(name: str, model: torch.nn.Module, plan: Path) -> Callable[..., Any]:
    if name in (WELDED, REGIONAL, TUNED):
        return torchweld.compile(model, plan=plan, regional=name == REGIONAL)
    if name == CACHED:
        return torchweld.compile(model, cache=plan.with_name("variants"))
    if name == BACKGROUND:
        return torchweld.compile(model, background=True)
    if name == FLAGS:
        use_best_flags(nested_graph_breaks=True)
    return model if name == EAGER else torch.compile(model)


def _seconds(call: Callable[[], Any], repeats: int) -> float:
    start = now()
    for _ in range(repeats):
        call()
    return (now() - start) / repeats


def _until_steady(call: Callable[[], Any], calls: int) -> float:
    """The time of those calls that took over five times as long as the final ones."""
    # Or chance would decide which contender pays for a full collection that the imports have made due.
    gc.collect()
    durations = [_seconds(call, 1) for _ in range(calls)]
    steady = statistics.median(durations[-max(calls // 10, 3) :])
    return sum(duration for duration in durations if duration > 5 * steady)


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _held_bytes() -> int:
    gc.collect()
    tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    sizes = {}
    for tensor in tensors:
        # The compiler's own stand-ins have no memory to ask about.
        with suppress(RuntimeError):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(size for address, size in sizes.items() if address)


def _graphs_run(call: Callable[[], Any]) -> int:
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        call()
    return sum(event.name.startswith("## Call CompiledFxGraph") for event in recording.events())
