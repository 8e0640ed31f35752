"""An autograd.Function's own rules hold under torch.func, and a jvp rule is no obstacle to training."""

import types

import pytest
import torch
from harness import agree, agree_over_time, assert_one_graph, repairs_of, tensors
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import torchweld

needs_transforms = pytest.mark.skipif(torch.__version__ < "2.10", reason="Dynamo traces less of torch.func here")
SLOPE = 3.0
SETTINGS = types.SimpleNamespace(slope=3.0)


def bump(x):
    return 1 / (1 + SLOPE * x * x)


class Rounding(torch.autograd.Function):
    """Neither rule is the derivative of the forward, and they differ."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return torch.round(x) + x / 8

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * bump(*ctx.saved_tensors)

    @staticmethod
    def jvp(ctx, tangent):
        return 2 * tangent * bump(*ctx.saved_tensors)


class Configured(Rounding):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * SETTINGS.slope


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 5


TRANSFORMS = {
    "grad": lambda x: grad(lambda h: (Rounding.apply(h) ** 2).sum())(x),
    "grad of each row": lambda x: vmap(grad(lambda h: Rounding.apply(h).sum()))(x),
    "vmap": lambda x: vmap(Rounding.apply)(x),
    "jacrev": lambda x: jacrev(Rounding.apply)(x[0]),
    "jvp": lambda x: jvp(Rounding.apply, (x,), (x.cos(),))[1],
}


def inputs():
    return tensors((3, 2), rounds=4, requires_grad=True)


@needs_transforms
@pytest.mark.parametrize("name", TRANSFORMS)
def test_rules_hold_under_a_transform_with_no_check(name):
    compiled = agree(lambda: TRANSFORMS[name], inputs(), train=True, backend="aot_eager", verify=False)
    assert_one_graph(compiled)


def slope_of(function):
    def program(x):
        y = x.sin().cos().exp()
        slope = grad(lambda h: function.apply(h).sum())(y)
        return (slope + y).sin().cos()

    return program


def test_rules_that_read_an_object_are_fenced_with_no_check():
    assert "fence" in repairs_of(agree(lambda: slope_of(Configured), inputs(), verify=False))


CHANGES = {
    "constant": lambda patch, number: patch.setitem(globals(), "SLOPE", float(number)),
    "helper": lambda patch, number: patch.setitem(globals(), "bump", torch.cos),
    "rule": lambda patch, number: patch.setattr(Rounding, "backward", staticmethod(lambda ctx, given: -given)),
}


@needs_transforms
@pytest.mark.parametrize("name", CHANGES)
def test_what_the_rules_name_changes_after_warm_up(name, monkeypatch):
    def make(compile):
        monkeypatch.undo()
        compiled = compile(slope_of(Rounding))

        def step(number, is_late):
            if is_late:
                CHANGES[name](monkeypatch, number)
            return compiled(torch.randn(3))

        return step

    agree_over_time(make, calls=11, late=4)


def doubled(x):
    return Doubling.apply(x.cos()).exp()


def test_jvp_rule_is_left_out_of_training_and_used_by_forward_ad():
    compiled = agree(lambda: doubled, inputs(), train=True, backend="aot_eager")
    assert_one_graph(compiled)
    x = torch.randn(3, 2, requires_grad=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(3, 2))
        torch.testing.assert_close(*(forward_ad.unpack_dual(run(dual)).tangent for run in (compiled, doubled)))


@needs_transforms
@pytest.mark.parametrize("transform", [hessian, jacfwd])
def test_forward_mode_for_each_row(transform):
    def program(x):
        return vmap(transform(lambda p: (0.5 * p.log() + p**3).sum()))(x.abs())

    calls = tensors((3, 2), (4, 2), (5, 2))
    calls[-1][0][0, 0] = 0
    assert_one_graph(agree(lambda: program, calls, backend="aot_eager"))


def test_torchs_kernels_are_as_before():
    before = dict(torch.ops.aten.view.default.py_kernels)
    torchweld.compile(doubled, backend="eager")(torch.ones(2))
    assert torch.ops.aten.view.default.py_kernels == before


class Penalized(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient + ctx.saved_tensors[0] / 10


class Averaging(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 2, x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx, first, second):
        return first if second is None else (first + second) / 2


@pytest.mark.parametrize("transform", [lambda apply: apply, torch.func.vmap], ids=["plain", "vmap"])
@pytest.mark.parametrize("function", [Penalized, Averaging])
def test_a_result_that_the_loss_stops_using(function, transform):
    def program(x):
        y = x.cos().exp().sin() * 2
        made = transform(function.apply)(y)
        first, second = (y, made) if function is Penalized else made
        return first.sin().exp().cos(), second.cos().exp().sin()

    def make(compile):
        compiled = compile(program)

        def step(number, is_late):
            first, second = compiled(x := torch.ones(2, 2, requires_grad=True))
            (first if is_late else first + second).sum().backward()
            return x.grad

        return step

    agree_over_time(make)
