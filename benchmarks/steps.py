"""Whole training steps, in eager, under torch.compile and under torchweld: python -m benchmarks.steps [NAME]...

Each contender first trains for 300 steps from the same seed, and its losses and weights are compared with eager's.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import torchweld
from benchmarks.measuring import speed
from benchmarks.step_workloads import SIX, WORKLOADS, Training, plain_by_hand
from benchmarks.table import machine

STEPS = 300
ROUNDS = 60
STEPS_IN_A_ROUND = 16
COLUMNS = ("Step", "Graphs", "Over eager", "Over `torch.compile`", "Loss", "Weights", "Seconds to warm up")


class Trainer:
    def __init__(self, build: Callable[[], Training], compiler: Callable[..., Any]) -> None:
        torch.manual_seed(0)
        step, self._batches, model = build()
        self.step = compiler(step)
        start = time.perf_counter()
        self.losses = torch.tensor([float(torch.as_tensor(loss).detach()) for loss in self.train(STEPS)])
        self.seconds = time.perf_counter() - start
        self.weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    def train(self, steps: int) -> list[Any]:
        return [self.step(*self._batches[number % len(self._batches)]) for number in range(steps)]


def _seconds_in_turns(trainers: dict[str, Trainer]) -> dict[str, list[float]]:
    order = random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(ROUNDS):
        for name in order.sample(list(trainers), len(trainers)):
            start = time.process_time()
            trainers[name].train(STEPS_IN_A_ROUND)
            samples[name].append(time.process_time() - start)
    return samples


def _distance(got: torch.Tensor, want: torch.Tensor) -> str:
    """The largest difference, over the largest value."""
    return f"{(got - want).abs().max() / want.abs().max():.0e}"


def measure(name: str) -> float:
    """Prints a row, and gives the speed over the better of eager and ``torch.compile``."""
    torch.compiler.reset()
    compilers = {"eager": lambda step: step, "torchweld": torchweld.compile, "torch.compile": torch.compile}
    trainers = {
        tool: Trainer(WORKLOADS[name], compiler) for tool, compiler in compilers.items() if tool != "torch.compile"
    }
    try:
        trainers["torch.compile"] = Trainer(WORKLOADS[name], torch.compile)
    except RuntimeError as error:
        print(f"torch.compile raises on {name}: {str(error).splitlines()[0]}")
    if name == "plain":
        trainers["by hand"] = Trainer(plain_by_hand, torch.compile)
    seconds = _seconds_in_turns(trainers)
    over = {tool: speed(seconds["torchweld"], times) for tool, times in seconds.items()}
    ours, eager = trainers["torchweld"], trainers["eager"]
    (summary,) = torchweld.report(ours.step).to_dict()["programs"]
    distances = _distance(ours.losses, eager.losses), _distance(ours.weights, eager.weights)
    warm_up = " and ".join(
        f"{trainers[tool].seconds:.0f}" for tool in ("torchweld", "torch.compile") if tool in trainers
    )
    row = (
        f"`{name}`",
        summary["graphs_per_call"],
        over["eager"],
        over.get("torch.compile", "raises"),
        *distances,
        warm_up,
    )
    print("|", " | ".join(map(str, row)), "|", flush=True)
    if "by hand" in over:
        print(f"Over the same step as one graph by hand: {over['by hand']}", flush=True)
    return min(over["eager"], over.get("torch.compile", over["eager"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)}; default all")
    names = parser.parse_args().names or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"nothing is named {', '.join(sorted(unknown))}")
    # torch.compile does this to the whole process, so all three get it from the start.
    torch.distributions.Distribution.set_default_validate_args(False)
    print(machine())
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    gains = {name: measure(name) for name in names}
    if all(build.__name__ in gains for build in SIX):
        mean = statistics.geometric_mean(gains[build.__name__] for build in SIX)
        print(f"Geometric mean of the first six, over the better of eager and torch.compile: {mean:.2f}")


if __name__ == "__main__":
    main()
