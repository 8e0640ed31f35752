"""Hoisted and sealed code stays right when the program changes after warm-up."""

import bisect
import functools
import heapq
import random
import types
import zlib

import numpy as np
import pytest
import scipy.ndimage
import scipy.special
import scipy.stats
import torch
from harness import agree_over_time, assert_one_graph, repairs_of
from torch import nn

X = torch.linspace(-1, 1, 4)
STEPS = 0


def body(x):
    return (x * 2).sin() + x.cos()


def test_gradients_are_cleared_after_the_step_and_not_before():
    def make(wrap):
        layer = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

        @wrap
        def update():
            if nn.utils.clip_grad_norm_(layer.parameters(), 1.0).isfinite():
                optimizer.step()
            optimizer.zero_grad()

        def step(number, late):
            layer(X).square().sum().backward()
            update()
            return layer.weight.detach(), layer.weight.grad

        return step

    assert "hoist" not in repairs_of(agree_over_time(make))


def test_a_callable_that_is_swapped_for_one_with_an_effect():
    def make(wrap):
        settings, heap = types.SimpleNamespace(digest=zlib.crc32), []
        program = wrap(lambda x: body(body(x) * (settings.digest(b"key") % 5)))

        def noting(key):
            heapq.heappush(heap, -len(heap))
            return len(heap)

        def step(number, late):
            settings.digest = noting if late else zlib.crc32
            return program(X), heap

        return step

    assert "hoist" in repairs_of(agree_over_time(make))


def test_an_effect_on_a_path_that_is_first_taken_late():
    def make(wrap):
        warned = []

        def level(name):
            if (checksum := zlib.crc32(name)) % 2:
                warned.append(name)
            return checksum % 5 + len(warned)

        program = wrap(lambda x, name: body(body(x) * level(name)))
        return lambda number, late: (program(X, b"a" if late else b"d"), warned)

    agree_over_time(make)


@pytest.mark.parametrize("kept_in", ["class", "global", "list", "tensor"])
def test_hoisted_code_sees_what_the_call_has_just_written(kept_in):
    def make(wrap):
        global STEPS
        STEPS, history, total = 0, [0], torch.zeros(())

        class Schedule:
            steps = 0

        schedule = Schedule()

        def stage():
            steps = {"class": schedule.steps, "global": STEPS, "list": history[0], "tensor": total}[kept_in]
            return bisect.bisect([11, 14], steps)

        @wrap
        def program(x):
            global STEPS
            x = body(body(x))
            if kept_in == "class":
                Schedule.steps += 1
            elif kept_in == "global":
                STEPS += 1
            elif kept_in == "list":
                history[0] += 1
            else:
                total.add_(1)
            return body(x * 0.5 ** stage())

        return lambda number, late: program(X)

    agree_over_time(make)


def test_a_cache_is_filled_by_eager_alone():
    def make(wrap):
        projection = functools.cache(lambda size: torch.randn(size, size))
        program = wrap(lambda x: body(x @ projection(len(x))))
        return lambda number, late: program(torch.ones(5 if late else 4))

    assert_one_graph(agree_over_time(make, calls=20))


@pytest.mark.parametrize("draw", ["randint", "uniform", "shuffle"])
def test_a_models_own_dice(draw):
    def make(wrap):
        dice = random.Random(2)

        @wrap
        def program(x):
            order = [1, 2, 3]
            x = body(body(x))
            number = dice.shuffle(order) or order[0] if draw == "shuffle" else getattr(dice, draw)(2, 50)
            return body(x * number)

        return lambda number, late: (program(torch.ones(number if late else 4)), dice.getstate())

    compiled = agree_over_time(make)
    assert "fence" not in repairs_of(compiled)


def test_hoisted_code_runs_in_the_grad_mode_of_its_place():
    def make(wrap):
        weight, own = torch.ones(4, requires_grad=True), torch.Generator()

        def noise():
            return torch.randn(4, generator=own) * weight

        @wrap
        def program(x):
            with torch.no_grad():
                fixed = noise()
            return body(x * weight + fixed)

        return lambda number, late: torch.autograd.grad(program(X).sum(), weight)

    agree_over_time(make)


def test_a_sealed_method_that_is_swapped():
    def make(wrap):
        law = scipy.stats.logistic(0, 1)
        program = wrap(lambda x, method: body(torch.from_numpy(method(x.numpy()))))
        return lambda number, late: program(X, law.sf if late else law.cdf)

    assert "seal" in repairs_of(agree_over_time(make))


def test_a_sealed_global_that_is_swapped_for_one_with_an_effect(monkeypatch):
    def make(wrap):
        seen, library = [], types.ModuleType("library")
        library.routine = scipy.special.erf
        monkeypatch.setitem(globals(), "LIBRARY", library)

        @wrap
        def program(x):
            y = body(torch.from_numpy(LIBRARY.routine(x.numpy())))  # noqa: F821
            return y if x.sum() < 5 else -y

        def step(number, late):
            if late:
                library.routine = lambda array: seen.append(1) or array * 2
            return program(X + number % 2 * 9 * late), seen

        return step

    agree_over_time(make)


@pytest.mark.parametrize("way", ["argument", "vectorized"])
def test_a_callbacks_late_effect_happens_once(way):
    def make(wrap):
        large = []

        def mean(window):
            if np.max(window) > 20:
                large.append(1)
            return np.mean(window)

        each = np.vectorize(mean)

        @wrap
        def program(x):
            given = body(body(x)).add(x).numpy()
            y = torch.from_numpy(scipy.ndimage.generic_filter(given, mean, 3) if way == "argument" else each(given))
            return body(y) if y.max() < 10 else -y

        return lambda number, late: (program(X * (50 if late else 1)), large)

    agree_over_time(make)


def test_a_sealed_result_keeps_its_strides():
    def make(wrap):
        program = wrap(lambda x: torch.from_numpy(scipy.special.erf(body(x).t().numpy())) + 1)
        return lambda number, late: program(X.expand(3, 4) + 1).stride()

    assert_one_graph(agree_over_time(make))
