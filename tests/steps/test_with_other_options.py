"""A whole step with the worker, the cache, a plan and the race."""

import pytest
import torch
from steps.test_whole_steps import _with_adam, usual, zeroing_last
from steps.training import assert_whole, batch, needs_steps, train

import torchweld
from torchweld.api import summarize

pytestmark = needs_steps


def test_a_restart_loads_the_step(tmp_path):
    assert_whole(train(_with_adam(usual), backend="inductor", cache=tmp_path / "cache"))
    restarted = train(_with_adam(usual), backend="inductor", cache=tmp_path / "cache")
    assert summarize(restarted).traces == 0, str(torchweld.report(restarted))


def test_the_worker_compiles_the_step():
    losses = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        step = _with_adam(usual)()[0]
        step = torchweld.compile(step, background=True) if is_compiled else step
        losses.append([step(*batch()).item() for _ in range(3)])
        assert not is_compiled or torchweld.wait(step, 300)
        losses[-1] += [step(*batch()).item() for _ in range(5)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert_whole(step)
    assert summarize(step).eager_calls < 8 and not summarize(step).notes


@pytest.mark.parametrize("body", [usual, lambda *given: zeroing_last(*given)[0]])
def test_a_step_is_raced_though_its_losses_are_kept(body):
    step = torchweld.compile(_with_adam(body)()[0], backend="eager")
    losses = [step(*batch()) for _ in range(100)]
    assert summarize(step).speedup is not None and losses[-1] < 10
