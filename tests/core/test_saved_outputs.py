"""A write to an output between the forward and the backward ends as in eager, whatever the backend has saved."""

import weakref

import pytest
import torch
from harness import Counting, assert_same

import torchweld
from torchweld.runtime.autograd.replay import Replay

BACKENDS = ["aot_eager", "inductor"]


def history(program):
    """The gradients of each call, or its error. From the fifth call on, the caller writes to the first output."""
    weight, seen = torch.linspace(-1, 1, 9).view(3, 3).requires_grad_(), []
    for number in range(7):
        weight.grad = None
        first, loss = program(torch.linspace(0, number + 1, 9).view(3, 3), weight)
        if number >= 4:
            first.mul_(2)
        try:
            (first.sum() + loss).backward()
            seen.append(weight.grad)
        except RuntimeError as error:
            seen.append("modified by an inplace operation" in str(error))
    return seen


def compared(program, inner):
    backend = Counting(inner)
    got = history(torchweld.compile(program, backend=backend))
    assert_same(got, history(program))
    assert backend.runs >= 5
    return got


def saved_result(x, weight):
    """No backend would rather compute this again."""
    return torch.linalg.inv(x @ weight + 20 * torch.eye(3))


def part_of_a_saved_result(x, weight):
    return saved_result(x, weight).mT[:2], weight.sum()


def detached_saved_result(x, weight):
    result = saved_result(x, weight)
    return result.detach(), result.sum()


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def saved_by_a_custom_function(x, weight):
    result = Exponential.apply(x @ weight)
    return result, result.sum()


def part_of_what_only_a_backend_saves(x, weight):
    product = x @ weight
    return product[:2], product.tanh().sum()


def what_only_a_backend_saves(x, weight):
    product = x @ weight
    return product, product.tanh().sum()


@pytest.mark.skipif(torch.__version__ < "2.10", reason="a replay saves through hooks there, which test no version")
@pytest.mark.parametrize("inner", BACKENDS)
@pytest.mark.parametrize("program", [part_of_a_saved_result, detached_saved_result])
def test_it_raises_where_eager_has_saved_the_output(program, inner):
    assert compared(program, inner)[-1] is True


@pytest.mark.parametrize("inner", BACKENDS)
@pytest.mark.parametrize("program", [part_of_what_only_a_backend_saves, what_only_a_backend_saves])
def test_it_gives_eagers_gradient_where_eager_has_not(program, inner):
    assert torch.is_tensor(compared(program, inner)[-1])


def test_it_raises_where_a_custom_function_has_saved_the_output():
    backend = Counting("aot_eager")
    got = history(torchweld.compile(saved_by_a_custom_function, backend=backend))
    assert_same(got[:5], history(saved_by_a_custom_function)[:5])
    assert got[4] is True and backend.runs


def test_an_output_that_is_left_alone_is_neither_replayed_nor_kept(monkeypatch):
    monkeypatch.setattr(Replay, "run", lambda *args: pytest.fail("the graph was replayed"))
    backend = Counting("aot_eager")
    compiled = torchweld.compile(part_of_a_saved_result, backend=backend)
    for _ in range(4):
        runs = backend.runs
        part, loss = compiled(torch.ones(3, 3), torch.ones(3, 3, requires_grad=True))
        memory = weakref.ref(part.untyped_storage())
        (loss := part.sum() + loss).backward()
    del part
    assert backend.runs > runs and memory() is None
