"""Objects, memory and orders that come to differ after warm-up, where Dynamo's own guards would not notice."""

import logging
import math
import os
import types
import zlib

import pytest
import scipy.special
import torch
from harness import agree, agree_over_time, assert_one_graph, compile_without, repairs_of, tensors
from torch import nn
from torch.utils.checkpoint import checkpoint

X = torch.linspace(-1, 1, 8).view(2, 4)


def body(x):
    return (x * 2).sin() + x.cos()


def test_keywords_in_another_order():
    def make(wrap):
        program = wrap(lambda **parts: body(torch.cat(list(parts.values()))))
        return lambda number, late: program(b=-X, a=X) if late else program(a=X, b=-X)

    assert_one_graph(agree_over_time(make))


@pytest.mark.parametrize("new", [lambda: types.SimpleNamespace(scale=1.0), lambda: nn.Identity()])
def test_two_objects_that_become_one(new):
    def make(wrap):
        @wrap
        def program(x, written, read):
            written.scale = 3.0
            return body(x * read.scale)

        def step(number, late):
            one, other = new(), new()
            one.scale = other.scale = 1.0
            return program(X, one, one if late else other)

        return step

    assert_one_graph(agree_over_time(make))


def test_a_copy_that_becomes_a_view():
    def make(wrap):
        @wrap
        def program(x, width):
            y = body(x)
            part = y[:, : int(width)].contiguous()
            part.mul_(2)
            return body(y)

        return lambda number, late: program(X, torch.tensor(4.0 if late else 2.0))

    agree_over_time(make)


def test_a_leaf_that_gains_a_history():
    def make(wrap):
        program = wrap(lambda x: body(x) * (2 if x.grad_fn is None else 3))
        leaf = X.clone().requires_grad_()
        return lambda number, late: program(leaf * 1 if late else leaf).detach()

    agree_over_time(make)


def test_a_cache_that_is_keyed_by_a_version():
    def make(wrap):
        weight, cache = torch.ones(4), {}

        @wrap
        def program(x):
            x = body(x)
            if cache.get("version") != weight._version:
                cache.update(version=weight._version, doubled=weight * 2)
            return body(x * cache["doubled"])

        return lambda number, late: (weight.add_(1) if late else None, program(X))

    agree_over_time(make)


def test_getenv(monkeypatch):
    def make(wrap):
        monkeypatch.delenv("DOUBLED", raising=False)
        program = wrap(lambda x: body(x) * (2 if os.getenv("DOUBLED") else 1))
        return lambda number, late: (late and monkeypatch.setenv("DOUBLED", "1"), program(X))

    assert_one_graph(agree_over_time(make))


def test_max_of_two_tensors_keeps_the_first_beside_nan():
    def make(wrap):
        program = wrap(lambda x, other: body(x) * max(x.sum() + 1, other))
        return lambda number, late: program(X, torch.tensor(math.nan if late else 2.0))

    assert_one_graph(agree_over_time(make))


def test_a_set_of_integers_from_a_tensor():
    def make(wrap):
        program = wrap(lambda x, labels: body(x) * len(set(labels.tolist())))
        return lambda number, late: program(X, torch.tensor([1, 2, 2 + late]))

    agree_over_time(make)


def test_a_returned_generator():
    def make(wrap):
        @wrap
        def program(x):
            y = body(x)
            return (y * factor for factor in range(2))

        return lambda number, late: list(program(X))

    agree_over_time(make)


def test_a_conversion_with_an_effect_is_not_moved():
    def make(wrap):
        class Name:
            asked = 0

            def __str__(self):
                self.asked += 1
                return "name"

        name = Name()

        @wrap
        def program(x):
            x = body(x)
            x = x * (zlib.crc32(str(name).encode()) % 3)
            return body(x) if x.max() < 50 else x

        return lambda number, late: (program(X * (100 if late else 1)), name.asked)

    agree_over_time(make)


def test_a_handler_that_is_added_late_reads_the_state_of_the_moment():
    def make(wrap):
        logger, state, seen = logging.Logger("steps"), {"step": 2}, []

        class Noting(logging.Handler):
            def emit(self, record):
                seen.append(state["step"])

        @wrap
        def program(x):
            x = body(x)
            logger.warning("a step")
            state["step"] += 1
            return body(x)

        logger.addHandler(logging.NullHandler())
        return lambda number, late: (number == 10 and logger.addHandler(Noting()), program(X), seen)

    assert "defer" in repairs_of(agree_over_time(make))


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.block, self.reentrant = (
            nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4)),
            reentrant,
        )

    def forward(self, x):
        return body(checkpoint(self.block, body(x), use_reentrant=self.reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
def test_batch_norm_under_a_checkpoint_is_updated_twice(reentrant):
    agree(
        lambda: Checkpointed(reentrant), tensors((3, 4), rounds=6, requires_grad=True), train=True, backend="aot_eager"
    )


def test_a_restructured_branch_has_a_backward():
    def program(x):
        y = body(x)
        y = y.sin() if y.sum() > 0 else y.cos()
        return y * 2

    calls = tensors((3, 4), rounds=6, requires_grad=True)
    compiled = agree(lambda: program, calls, train=True, compiler=lambda f: compile_without(f, "assume", "seal"))
    assert "restructure" in repairs_of(compiled)


def test_a_late_double_backward_beside_a_seal_and_an_update():
    def make(wrap):
        weight, other = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)

        @wrap
        def program(x):
            with torch.no_grad():
                other.mul_(0.9)
            return body(x * weight).sum() * torch.from_numpy(scipy.special.erf(x.numpy())).abs().sum()

        def step(number, late):
            (slope,) = torch.autograd.grad(program(X), weight, create_graph=late)
            return torch.autograd.grad(slope.square().sum(), weight) if late else slope

        return step

    assert_one_graph(agree_over_time(make))
