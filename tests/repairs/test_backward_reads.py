"""A custom backward sees Python state as it is when the backward runs."""

import functools
import types

import pytest
import torch
from harness import agree_over_time, assert_one_graph, compiled_answers

import torchweld

SCALE = 1.0


def body(x):
    return (x.sin() * 2 + 1).cos()


def scaled_by(read):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kept):
            ctx.kept = kept
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * read(ctx), None

    return Scale


def from_global(ctx):
    return SCALE


def gradients(program, change, wrap):
    program, seen = wrap(program), []
    for call in range(9):
        change(1.0)
        y = program(x := torch.ones(2, requires_grad=True))
        change(1.0 if call < 6 else 5.0)
        y.sum().backward()
        seen.append(x.grad)
    return program, seen


def compare(program, change):
    compiled, got = gradients(program, change, lambda f: torchweld.compile(f, backend="aot_eager"))
    torch.testing.assert_close(got, gradients(program, change, lambda f: f)[1])
    assert compiled_answers(compiled)
    return compiled


WAYS = ["global", "global in a lambda", "closure", "attribute", "getattr", "item", "tensor", "class"]


@pytest.mark.parametrize("way", [*WAYS, "object on ctx", "dict on ctx", "tensor on ctx"])
def test_value_changed_between_forward_and_backward(way):
    number, config, table, tensor = 1.0, types.SimpleNamespace(), {}, torch.ones(())

    class Settings:
        scale = 1.0

    def change(value):
        global SCALE
        nonlocal number
        SCALE = number = config.scale = table["scale"] = Settings.scale = value
        tensor.data.fill_(value)

    read, kept = {
        "global": (from_global, None),
        "global in a lambda": (lambda ctx: SCALE, None),
        "closure": (lambda ctx: number, None),
        "attribute": (lambda ctx: config.scale, None),
        "getattr": (lambda ctx: getattr(ctx.kept, "scale", 1), config),
        "item": (lambda ctx: table["scale"], None),
        "tensor": (lambda ctx: tensor + 0, None),
        "class": (lambda ctx: Settings.scale, None),
        "object on ctx": (lambda ctx: ctx.kept.scale, config),
        "dict on ctx": (lambda ctx: ctx.kept["scale"], table),
        "tensor on ctx": (lambda ctx: ctx.kept + 0, tensor),
    }[way]
    function = scaled_by(read)

    def program(x):
        x = body(x)
        x = function.apply(x, kept)
        return body(x)

    compare(program, change)


def test_list_that_the_call_changes_after_the_forward():
    function = scaled_by(lambda ctx: ctx.kept[0])

    def program(x):
        scales = [1.0]
        x = function.apply(body(x), scales)
        scales[0] = 3.0
        return body(x)

    compare(program, lambda value: None)


def test_what_the_forward_chose_stays_in_the_graph():
    function = scaled_by(lambda ctx: ctx.kept[0] * ctx.kept[1][0] * torch.pi * torch.ones((), dtype=torch.float32))
    assert_one_graph(compare(lambda x: body(function.apply(body(x), (SCALE, [2.0]))), lambda value: None))


def number_assigned_again(x):
    x = body(x)
    scale = 2.0
    x.register_hook(lambda gradient: gradient * scale)
    scale = 3.0
    return body(x)


def tensor_assigned_again(x):
    x = body(x)
    x.register_hook(lambda gradient: gradient * x.detach())
    x = x * 3
    return body(x)


def function_assigned_again(x):
    x = body(x)
    squash = torch.sin
    x.register_hook(lambda gradient: squash(gradient))
    squash = torch.cos
    return body(x)


def loop_variable(x):
    for depth in (1, 2):
        x = body(x)
        x.register_hook(lambda gradient: gradient * depth)  # noqa: B023
    return body(x)


def read_by_a_helper(x):
    x = body(x)
    scale = 2.0
    helpers = [lambda: scale]
    x.register_hook(lambda gradient: gradient * helpers[0]())
    scale = 3.0
    return body(x)


def tensor_written_later(x):
    x = body(x)
    mask = torch.ones(2)
    x.register_hook(lambda gradient: gradient * mask)
    mask[0] = 0
    return body(x)


def default_written_later(x):
    x = body(x)
    scales = [2.0]
    x.register_hook(lambda gradient, held=scales: gradient * held[0])
    scales[0] = 3.0
    return body(x)


def context_written_later(x, function=scaled_by(lambda ctx: ctx.kept)):  # noqa: B008
    mask = torch.ones(2)
    x = function.apply(body(x), mask)
    mask[0] = 0
    return body(x)


CHANGED_BY_THE_CALL = [
    number_assigned_again,
    tensor_assigned_again,
    function_assigned_again,
    loop_variable,
    read_by_a_helper,
    tensor_written_later,
    default_written_later,
    context_written_later,
]


@pytest.mark.parametrize("program", CHANGED_BY_THE_CALL)
def test_what_the_call_changes_after_the_registration(program):
    compare(program, lambda value: None)


@pytest.mark.parametrize("way", ["default", "partial", "partial in the call"])
def test_bound_argument_changed_between_forward_and_backward(way):
    table = {}

    def scaled(gradient, settings=table):
        return gradient * settings["scale"]

    hook = scaled if way == "default" else functools.partial(lambda held, gradient: gradient * held["scale"], table)

    def program(x):
        x = body(x)
        x.register_hook(functools.partial(scaled, settings=table) if way == "partial in the call" else hook)
        return body(x)

    compare(program, lambda value: table.update(scale=value))


@pytest.mark.parametrize("way", ["returned", "returned detached", "view of an argument"])
def test_a_hooks_tensor_that_the_caller_writes_to(way):
    def program(x, given):
        x = body(x)
        mask = given[:1] if way == "view of an argument" else given * 1
        x.register_hook(lambda gradient: gradient * mask)
        return body(x), mask.detach() if way == "returned detached" else mask

    def make(wrap):
        compiled = wrap(program)

        def step(number, is_late):
            y, mask = compiled(x := torch.ones(2, requires_grad=True), torch.ones(2))
            if is_late:
                mask.mul_(3)
            y.sum().backward()
            return x.grad

        return step

    agree_over_time(make, calls=8, late=6)


def test_a_hook_whose_variables_stay_is_in_the_graph():
    def program(x):
        x = body(x)
        mask = x.detach() > 0
        for depth in (1, 2):
            x = body(x)
            x.register_hook(lambda gradient, scale=depth: gradient * mask * scale)
        return body(x)

    assert_one_graph(compare(program, lambda value: None))


def times(factor):
    return lambda gradient: gradient * factor


def test_a_closure_that_the_backward_makes_is_in_the_graph():
    """Triton's ``kernel[grid]`` makes one."""
    scale = scaled_by(lambda ctx: times(2.0)(3.0))
    assert_one_graph(compare(lambda x: body(scale.apply(body(x), None)), lambda value: None))


def test_a_closure_from_the_forward_that_is_set_after_the_registration():
    def adjustable(factor):
        def adjust(value):
            nonlocal factor
            factor = value

        return lambda gradient: gradient * factor, adjust

    def program(x):
        x = body(x)
        hook, adjust = adjustable(2.0)
        x.register_hook(hook)
        adjust(7.0)
        return body(x)

    compare(program, lambda value: None)


def test_a_setter_that_the_call_returns():
    def program(x):
        scale = 2.0

        def set_scale(value):
            nonlocal scale
            scale = value

        x = body(body(x))
        x.register_hook(lambda gradient: gradient * scale)
        return body(x), set_scale

    def make(wrap):
        compiled = wrap(program)

        def step(number, is_late):
            y, set_scale = compiled(x := torch.ones(2, requires_grad=True))
            if is_late:
                set_scale(9.0)
            y.sum().backward()
            return x.grad

        return step

    steps = make(lambda f: f), make(lambda f: torchweld.compile(f, backend="aot_eager"))
    torch.testing.assert_close(*([step(number, number > 5) for number in range(9)] for step in steps))
