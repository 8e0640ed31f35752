"""A device that is nearly full, through an operator whose results draw on a budget."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from harness import assert_one_graph, assert_same, compiled_answers, repairs_of
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import torchweld
from torchweld.api import summarize
from torchweld.lifecycle import learner
from torchweld.policy import POLICY

Pool = SimpleNamespace(limit=0, peak=0, blocks={})


@pytest.fixture(autouse=True)
def emptied_pool():
    yield
    Pool.blocks = {}


@torch.library.custom_op("memory_tests::allocate", mutates_args=())
def allocate(x: torch.Tensor) -> torch.Tensor:
    Pool.blocks = {block: size for block, size in Pool.blocks.items() if not block.expired()}
    if (used := sum(Pool.blocks.values()) + x.numel()) > Pool.limit:
        raise torch.OutOfMemoryError("out of memory")
    Pool.peak = max(Pool.peak, used)
    result = x * 1
    Pool.blocks[StorageWeakRef(result.untyped_storage())] = x.numel()
    return result


allocate.register_fake(torch.empty_like)
allocate.register_autograd(lambda ctx, gradient: gradient)


class Hungry(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.scale, self.branches = nn.Parameter(torch.ones(16)), branches

    def forward(self, x):
        for _ in range(4):
            x = allocate(x * self.scale).sin()
        return x.sum() * (2 if self.branches and x.isnan().any() else 1)


def train(model, rows, limit, **options):
    Pool.limit, Pool.peak, Pool.blocks = limit, 0, {}
    compiled = torchweld.compile(model, **{"backend": "eager", **options})
    for count in rows:
        x = torch.randn(count, 16)
        try:
            (got,) = torch.autograd.grad(compiled(x), model.scale)
        except torch.OutOfMemoryError:
            assert 64 * count > limit
            continue
        assert_same(got, torch.autograd.grad(model(x), model.scale)[0])
    assert_one_graph(compiled)
    assert compiled_answers(compiled)
    return compiled


@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize("rows", [[4] * 8, [50, 20, *[4] * 8], [4, 4, 4, 50, 4, 4]])
def test_a_step_that_nearly_fills_the_device_is_checked_also_after_one_that_does_not_fit(rows, branches, tmp_path):
    compiled = train(Hungry(branches), rows, limit=4 * 64 + 64, plan=tmp_path / "plan.toml")
    assert not summarize(compiled).unchecked and "gradients" in summarize(compiled).checked
    assert repairs_of(compiled) == ({"assume"} if branches else set())
    assert not any(word in (tmp_path / "plan.toml").read_text() for word in ("contain", "fence"))


def test_a_program_that_fits_only_when_compiled_may_branch_on_what_eager_cannot_compute():
    def program(x):
        y = allocate(x.sin().cos()).exp()
        return y.sum().tolist() + 1 if y.sum() > 0 else 0

    def backend(graph, _):
        def run(*inputs):
            Pool.limit = 100
            try:
                return graph(*inputs)
            finally:
                Pool.limit = 0

        return run

    Pool.limit, Pool.blocks, x = 0, {}, torch.ones(4)
    compiled = torchweld.compile(program, backend=backend)
    assert [compiled(x) for _ in range(3)] == [x.sin().cos().exp().sum().item() + 1] * 3


def test_large_activations_are_held_once():
    rows = 1 << 15
    train(Hungry(False), [rows] * 5, limit=1 << 40)
    assert Pool.peak == 64 * rows


def test_the_search_comes_before_the_gradients_where_they_outweigh_the_activations(monkeypatch):
    """On the second call, its backward would hold a second set of them."""
    monkeypatch.setattr(learner, "POLICY", replace(POLICY, most_activations_beside_a_search=0))
    for rows, traces in ((2, 1), (200, 0)):
        compiled = torchweld.compile(nn.Sequential(nn.Linear(64, 64), nn.Tanh()), backend="eager")
        compiled(torch.randn(rows, 64))
        assert summarize(compiled).traces == traces


@pytest.mark.parametrize("when", ["compiling", "running"])
def test_a_backend_that_once_runs_out_of_memory_is_not_blamed(when):
    failures = [when]

    def fail(now):
        if now in failures:
            raise torch.OutOfMemoryError(f"out of memory while {failures.pop()}")

    def backend(graph, _):
        fail("compiling")
        return lambda *inputs: fail("running") or graph(*inputs)

    compiled = train(Hungry(False), [4] * 6, limit=1 << 20, backend=backend)
    assert not failures and not repairs_of(compiled) and "gradients" in summarize(compiled).checked
