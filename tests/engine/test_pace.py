"""The race against eager, on a clock that the test controls."""

import functools

import pytest
import torch
from harness import Counting

import torchweld
from torchweld.engine import pace
from torchweld.engine.api import summarize
from torchweld.engine.wrappers import program_of


def raced(monkeypatch, program, cost):
    """Runs 100 calls on a clock that takes 1 for each reading, and ``cost`` more for each run of a graph."""
    backend, readings = Counting(), iter(range(10**6))
    clock = lambda: next(readings) + cost * backend.runs  # noqa: E731
    monkeypatch.setattr(pace, "Race", functools.partial(pace.Race, clock=clock))
    compiled = torchweld.compile(program, backend=backend)
    program_of(compiled).context.backend.is_worth_timing = True
    with torch.no_grad():
        for turn in range(100):
            x = torch.full((3,), turn + 1.0)
            torch.testing.assert_close(compiled(x), program(x))
    return compiled, backend


def assuming(x):
    return x.sin().cos() + 1 if x.sum() > 0 else x


def runs_a_graph(compiled, backend, x):
    before = backend.runs
    with torch.no_grad():
        for _ in range(3):
            compiled(x)
    return backend.runs > before


@pytest.mark.parametrize(("cost", "stays"), [(1.0, False), (-0.5, True), (0.05, True)])
def test_a_repair_that_is_slower_than_eager_gives_way(monkeypatch, cost, stays):
    compiled, backend = raced(monkeypatch, assuming, cost)
    assert runs_a_graph(compiled, backend, torch.ones(3)) == stays
    assert any("as long as eager" in note for note in summarize(compiled).notes) != stays
    assert runs_a_graph(compiled, backend, torch.ones(5))


def test_a_program_that_needed_no_repair_is_not_raced(monkeypatch):
    assert runs_a_graph(*raced(monkeypatch, lambda x: x.sin().cos() + 1, 1.0), torch.ones(3))
