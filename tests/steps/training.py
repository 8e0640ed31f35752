"""Holding a compiled training step to eager's, call by call."""

import contextlib
import copy
import io
import itertools

import pytest
import torch
from harness import assert_same, seed, streams
from torch import nn

import torchweld
from torchweld.api import summarize

needs_steps = pytest.mark.skipif(torch.__version__ < "2.13", reason="this release cannot trace autograd calls")


def mlp(*widths):
    widths = widths or (4, 8, 3)
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def batch(rows=5):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


def state_of(held):
    """All that training changes, in modules, optimizers and whatever else has a ``state_dict``."""
    modules = [part for part in held if isinstance(part, nn.Module)]
    gradients = [weight.grad for module in modules for weight in module.parameters()]
    layouts = [None if gradient is None else (gradient.stride(), gradient.requires_grad) for gradient in gradients]
    return [part.state_dict() if hasattr(part, "state_dict") else part for part in held], gradients, layouts


def _seen(result):
    if isinstance(result, torch.Tensor):
        return result.detach(), result.requires_grad
    return [_seen(part) for part in result] if isinstance(result, (list, tuple)) else result


def train(make, *, calls=12, late=None, arguments=lambda number: batch(), **options):
    """``make`` gives a step, and what it changes. ``late`` is given those before each call from the ninth on.

    Returns the compiled step, of which compiled code has answered a call before the ninth.
    """
    histories = []
    for is_compiled in (False, True):
        seed(0)
        step, *held = make()
        step = torchweld.compile(step, **{"backend": "aot_eager", **options}) if is_compiled else step
        histories.append(history := [])
        for number in range(calls):
            if number == 8 and is_compiled:
                summary = summarize(step)
                assert summary.eager_calls < summary.calls, str(torchweld.report(step))
            if number >= 8 and late:
                late(number, *held)
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                try:
                    result = _seen(step(*arguments(number)))
                except (IndexError, RuntimeError, ValueError) as error:
                    result = f"{type(error).__name__}: {error}"[:60]
            history.append((copy.deepcopy((result, state_of(held))), printed.getvalue(), streams()))
    for want, got in zip(*histories, strict=True):
        assert_same(got, want)
    assert not isinstance(histories[0][0][0][0], str), histories[0][0][0][0]
    return step


def assert_whole(step, but_for=()):
    """One graph with the backward in it. Only lines that hold a word of ``but_for`` are left to Python."""
    summary = summarize(step)
    fenced = [finding.source for finding in summary.findings if finding.repair in ("fence", None)]
    assert summary.graphs_per_call == 1, str(torchweld.report(step))
    assert "backprop" in {finding.repair for finding in summary.findings}, str(torchweld.report(step))
    assert all(any(word in line for word in but_for) for line in fenced), str(torchweld.report(step))
