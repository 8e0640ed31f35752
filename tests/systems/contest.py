"""Running one program in eager and compiled, and saying how the two runs differ.

A program is a generator function. It is given what stands for ``torch.compile``, and yields the results of each step.
"""

import logging
import os
import traceback
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from harness import Counting, seed
from torch.utils._pytree import tree_leaves

import torchweld

BACKEND = os.environ.get("SYSTEMS_BACKEND", "aot_eager")
TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


@dataclass
class Outcome:
    error: str | None = None
    difference: str | None = None
    graphs: int = 0
    """Graphs that reached the backend."""
    graphs_in_last_step: int = 0
    reports: list = field(default_factory=list)
    """For torchweld: the report of each compiled program that was called."""

    @property
    def repairs(self):
        """The message of a finding for each repair that was used."""
        return {finding["repair"]: finding["message"] for report in self.reports for finding in report["findings"]}

    def assert_equals_eager(self):
        assert self.error is None, self.error
        assert self.difference is None, self.difference


def in_eager(program):
    seed(0)
    return list(program(lambda target, **options: target))


# pytest listens to every logger, and with a listener on this one torch prints each graph and guard.
@patch.object(logging.getLogger("torch.__trace"), "handlers", [])
def contest(compiler, program, expected, *, backend=BACKEND, tolerance=1e-4):
    """``expected``: what ``in_eager`` gave."""
    torch._dynamo.reset()
    counting, made, steps, outcome = Counting(backend), [], [], Outcome()

    def compile(target, **options):
        made.append(compiler(target, **{"backend": counting, **options}))
        return made[-1]

    seed(0)
    try:
        for step in program(compile):
            steps.append(step)
            outcome.graphs_in_last_step, counting.runs = counting.runs, 0
    except Exception:
        outcome.error = traceback.format_exc()
    else:
        outcome.difference = _difference(steps, expected, tolerance)
    outcome.graphs = counting.compiled
    if compiler.__module__.startswith("torchweld"):
        reports = (torchweld.report(compiled).to_dict()["programs"][0] for compiled in made)
        outcome.reports = [report for report in reports if report["calls"]]
    return outcome


def train_step(model, loss):
    """The loss and every gradient. The weights then move, so that a stale copy of them would show."""
    loss.backward()
    with torch.no_grad():
        parameters = [parameter for parameter in model.parameters() if parameter.grad is not None]
        gradients = [getattr(p.grad, "to_local", p.grad.detach)().clone() for p in parameters]
        assert gradients, "no parameter has a gradient"
        for parameter in parameters:
            parameter -= 0.05 * parameter.grad
    model.zero_grad()
    return loss.detach(), gradients


def _difference(got, want, tolerance):
    got, want = tree_leaves(got), tree_leaves(want)
    if len(got) != len(want):
        return f"{len(got)} results, and eager has {len(want)}"
    for position, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if type(ours) is not type(theirs):
            return f"result {position} is a {type(ours).__name__}, and eager's is a {type(theirs).__name__}"
        if isinstance(theirs, torch.Tensor):
            try:
                torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
            except AssertionError as error:
                return f"result {position}: {error}"
        elif ours != theirs:
            return f"result {position} is {ours!r}, and eager's is {theirs!r}"
    return None
