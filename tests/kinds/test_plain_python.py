"""Legacy spellings, type checkers and nested regions."""

import pytest
import torch
from harness import agree, agree_over_time, assert_one_graph, repairs_of, tensors
from torch.autograd import Variable


def legacy(x):
    scale = torch.arange(3.0)
    scale.requires_grad = False
    blank = Variable(torch.DoubleTensor(x.size()).fill_(1)) + torch.LongTensor(x.size(0), 3).zero_()
    return x * Variable(x.sin(), requires_grad=False) * scale + blank


def test_legacy_spellings_are_one_graph():
    calls = tensors((2, 3), (4, 3), (5, 3), requires_grad=True)
    assert_one_graph(agree(lambda: legacy, calls, train=True, backend="aot_eager"))


def test_variable_shares_its_memory():
    def program(x):
        Variable(x).mul_(2)
        return x.sin()

    assert_one_graph(agree(lambda: program, tensors((3,), rounds=4), backend="aot_eager"))


def test_weight_that_is_unfrozen_after_warm_up_is_frozen_again():
    def make(compile):
        weight = torch.nn.Parameter(torch.ones(3), requires_grad=False)

        def program(x):
            weight.requires_grad = False
            return (x * weight).sin().cos()

        compiled = compile(program)

        def step(number, is_late):
            weight.requires_grad_(is_late)
            return compiled(torch.randn(3)).requires_grad, weight.requires_grad

        return step

    agree_over_time(make)


class Checking(type):
    def __instancecheck__(cls, value):
        return isinstance(value, torch.Tensor) and value.shape[-1] <= cls.widest


class Narrow(metaclass=Checking):
    widest = 4


@pytest.mark.parametrize("classes", [Narrow, (str, (int, Narrow))])
def test_instance_check_sees_the_tensor_and_its_own_state(classes, monkeypatch):
    def make(compile):
        monkeypatch.undo()
        compiled = compile(lambda x: x.sin() if isinstance(x, classes) else x.cos())

        def step(number, is_late):
            if number == 14:
                monkeypatch.setattr(Narrow, "widest", 1)
            return compiled(torch.randn(2 + number % (4 if is_late else 3)))

        return step

    assert_one_graph(agree_over_time(make, calls=20, verify=False))


def test_union_with_an_instance_check_is_left_to_python():
    classes = Narrow | int

    def program(x):
        y = x.sin().cos().exp()
        is_narrow = isinstance(y, classes)
        return y * is_narrow

    agree(lambda: program, tensors((3,), rounds=5), verify=False)


class Scope:
    def __init__(self, residual):
        self.residual = residual


SCOPE = Scope(None)


@pytest.mark.skipif(not hasattr(torch.compiler, "nested_compile_region"), reason="this release has no such regions")
def test_nested_region_that_reads_what_the_call_replaces():
    @torch.compiler.nested_compile_region
    def block(x):
        return (SCOPE.residual * x).tanh()

    def program(x):
        global SCOPE
        for _ in range(3):
            SCOPE = Scope(x.cos())
            x = block(x)
        return x

    compiled = agree(lambda: program, tensors((3,), rounds=4), backend="aot_eager")
    assert_one_graph(compiled)
    assert "restructure" in repairs_of(compiled)
